; What entry points call besides kernels. Each gives true if the run must stop.
; A name after a dollar sign is the offset of that field of the context.

%Slot = type { ptr, i64 }  ; memory, capacity

define internal i1 @after_kernel(ptr %context, i64 %step) #0 {
  %step_field = getelementptr i8, ptr %context, i64 $step
  store i64 %step, ptr %step_field
  %ticks_field = getelementptr i8, ptr %context, i64 $ticks
  %ticks = load ptr, ptr %ticks_field
  %is_off = icmp eq ptr %ticks, null
  br i1 %is_off, label %check, label %note
note:
  %now = call i64 @llvm.readcyclecounter()
  %last = load i64, ptr %ticks
  store i64 %now, ptr %ticks
  %elapsed = sub i64 %now, %last
  %counters = getelementptr i64, ptr %ticks, i64 1
  %counter = getelementptr i64, ptr %counters, i64 %step
  %before = load i64, ptr %counter
  %after = add i64 %before, %elapsed
  store i64 %after, ptr %counter
  br label %check
check:
  %alarm_field = getelementptr i8, ptr %context, i64 $alarm
  %alarm = load ptr, ptr %alarm_field
  %flag = load volatile i64, ptr %alarm
  %is_due = icmp ne i64 %flag, 0
  br i1 %is_due, label %attend, label %done
attend:
  %attend_field = getelementptr i8, ptr %context, i64 $attend
  %function = load ptr, ptr %attend_field
  %reported = call i64 %function(ptr %context)
  br label %done
done:
  %error_field = getelementptr i8, ptr %context, i64 $error
  %error = load i64, ptr %error_field
  %failed = icmp ne i64 %error, 0
  ret i1 %failed
}

define internal i1 @start(ptr %context) #0 {
  %ticks_field = getelementptr i8, ptr %context, i64 $ticks
  %ticks = load ptr, ptr %ticks_field
  %is_off = icmp eq ptr %ticks, null
  br i1 %is_off, label %done, label %note
note:
  %now = call i64 @llvm.readcyclecounter()
  store i64 %now, ptr %ticks
  br label %done
done:
  ret i1 false
}

define internal i1 @fail(ptr %context, i64 %requirement) #0 {
  %error_field = getelementptr i8, ptr %context, i64 $error
  %error = sub i64 0, %requirement
  store i64 %error, ptr %error_field
  ret i1 true
}

define internal ptr @slot(ptr %context, i64 %number) #0 {
  %heap_field = getelementptr i8, ptr %context, i64 $heap
  %heap = load ptr, ptr %heap_field
  %slot = getelementptr %Slot, ptr %heap, i64 %number
  ret ptr %slot
}

define internal i1 @reserve(ptr %context, i64 %number, i64 %bytes) #0 {
  %slot = call ptr @slot(ptr %context, i64 %number)
  %capacity_field = getelementptr %Slot, ptr %slot, i64 0, i32 1
  %capacity = load i64, ptr %capacity_field
  %fits = icmp ule i64 %bytes, %capacity
  br i1 %fits, label %done, label %grow
grow:
  %grow_field = getelementptr i8, ptr %context, i64 $grow
  %function = load ptr, ptr %grow_field
  call void %function(ptr %context, i64 %number, i64 %bytes)
  br label %done
done:
  %reached = load i64, ptr %capacity_field
  %failed = icmp ugt i64 %bytes, %reached
  ret i1 %failed
}

define internal i1 @swap(ptr %context, i64 %first, i64 %second) #0 {
  %one = call ptr @slot(ptr %context, i64 %first)
  %other = call ptr @slot(ptr %context, i64 %second)
  %ones = load %Slot, ptr %one
  %others = load %Slot, ptr %other
  store %Slot %others, ptr %one
  store %Slot %ones, ptr %other
  ret i1 false
}

; Moves the scratch areas to slot 0.
define internal i1 @scratch(ptr %context, i64 %shared, i64 %each) #0 {
  %threads_field = getelementptr i8, ptr %context, i64 $threads
  %threads = load i64, ptr %threads_field
  %private = mul i64 %threads, %each
  %bytes = add i64 %shared, %private
  %failed = call i1 @reserve(ptr %context, i64 0, i64 %bytes)
  br i1 %failed, label %done, label %move
move:
  %slot = call ptr @slot(ptr %context, i64 0)
  %memory = load ptr, ptr %slot
  %shared_field = getelementptr i8, ptr %context, i64 $shared_scratch
  store ptr %memory, ptr %shared_field
  %rest = getelementptr i8, ptr %memory, i64 %shared
  %thread_field = getelementptr i8, ptr %context, i64 $thread_scratch
  store ptr %rest, ptr %thread_field
  %stride_field = getelementptr i8, ptr %context, i64 $thread_scratch_stride
  store i64 %each, ptr %stride_field
  br label %done
done:
  ret i1 %failed
}

define internal i1 @device(ptr %context, ptr %words, i64 %count) #0 {
  %device_field = getelementptr i8, ptr %context, i64 $device
  %function = load ptr, ptr %device_field
  %failure = call i64 %function(ptr %context, ptr %words, i64 %count)
  %failed = icmp ne i64 %failure, 0
  ret i1 %failed
}

declare i64 @llvm.readcyclecounter()
