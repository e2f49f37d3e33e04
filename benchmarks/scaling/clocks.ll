; The native part of clocks.py. A name after a dollar sign is a constant there, or the offset of a
; field of the context.

%Event = type { i64, i64, i64 }  ; kind, number, cycle counter
%Log = type { i64, i64, ptr }  ; length, capacity, events

; The log takes the place of the context's pool. What does not fit is only counted.
define void @note(ptr %context, i64 %kind, i64 %number) nounwind {
  %now = call i64 @llvm.readcyclecounter()
  %log_field = getelementptr i8, ptr %context, i64 $pool
  %log = load ptr, ptr %log_field
  %fields = load %Log, ptr %log
  %length = extractvalue %Log %fields, 0
  %capacity = extractvalue %Log %fields, 1
  %events = extractvalue %Log %fields, 2
  %longer = add i64 %length, 1
  store i64 %longer, ptr %log
  %last = call i64 @llvm.smin.i64(i64 %longer, i64 %capacity)
  %place = sub i64 %last, 1
  %event = getelementptr %Event, ptr %events, i64 %place
  %with_kind = insertvalue %Event poison, i64 %kind, 0
  %with_number = insertvalue %Event %with_kind, i64 %number, 1
  %whole = insertvalue %Event %with_number, i64 %now, 2
  store %Event %whole, ptr %event
  ret void
}

; In place of the pool's `parallel`. It runs the tasks in order, and notes how many are done.
define void @parallel(ptr %context, ptr %task, ptr %closure, i64 %count) nounwind {
entry:
  call void @note(ptr %context, i64 $LOOP, i64 0)
  %others = sdiv i64 %count, $MOST_READINGS
  %stride = add i64 %others, 1
  br label %look
look:
  %begin = phi i64 [0, %entry], [%end, %run]
  %has_more = icmp slt i64 %begin, %count
  br i1 %has_more, label %run, label %done
run:
  %full_end = add i64 %begin, %stride
  %end = call i64 @llvm.smin.i64(i64 %full_end, i64 %count)
  call void %task(ptr %context, ptr %closure, i64 %begin, i64 %end, i64 0)
  call void @note(ptr %context, i64 $TASKS, i64 %end)
  br label %look
done:
  ret void
}

; With the alarm always due, this is called after each kernel. Calls from within one find no step.
define i64 @attend(ptr %context) nounwind {
  %step_field = getelementptr i8, ptr %context, i64 $step
  %step = load i64, ptr %step_field
  %is_within = icmp slt i64 %step, 0
  br i1 %is_within, label %done, label %after
after:
  call void @note(ptr %context, i64 $KERNEL, i64 %step)
  store i64 -1, ptr %step_field
  br label %done
done:
  ret i64 0
}

define i64 @cycles() nounwind {
  %now = call i64 @llvm.readcyclecounter()
  ret i64 %now
}

; A task that lasts for as many cycles as its closure says.
define internal void @idle(ptr %context, ptr %closure, i64 %begin, i64 %end, i64 %thread) nounwind {
entry:
  %start = call i64 @llvm.readcyclecounter()
  %length = ptrtoint ptr %closure to i64
  %stop = add i64 %start, %length
  br label %spin
spin:
  %now = call i64 @llvm.readcyclecounter()
  %is_early = icmp slt i64 %now, %stop
  br i1 %is_early, label %spin, label %done
done:
  ret void
}

; The cycles that the real pool takes for a loop of two such tasks.
define i64 @time_loop(ptr %context, ptr %length) nounwind {
  %parallel_field = getelementptr i8, ptr %context, i64 $parallel
  %parallel = load ptr, ptr %parallel_field
  %start = call i64 @llvm.readcyclecounter()
  call void %parallel(ptr %context, ptr @idle, ptr %length, i64 2)
  %stop = call i64 @llvm.readcyclecounter()
  %cycles = sub i64 %stop, %start
  ret i64 %cycles
}
