; How generated code is called from Python, and how it calls back. A name after a dollar sign is a
; function of CPython or of the system, or the offset of a field of the context.
;
; An exception stays set in the thread while the run stops, and ctypes raises it when `enter`
; returns. A callback made by ctypes would lose one that a signal raises on its first line.

%Alarm = type { i64, ptr, ptr }  ; is due, the semaphore that winds it, one that nobody signals

@on_grow = private constant [8 x i8] c"on_grow\00"
@on_command = private constant [11 x i8] c"on_command\00"
@two_integers = private constant [3 x i8] c"LL\00"

define void @enter(ptr %entry, ptr %context, ptr %buffers, ptr %sizes) nounwind {
  call void @wind(ptr %context)
  %state = call ptr $PyEval_SaveThread()
  call void %entry(ptr %context, ptr %buffers, ptr %sizes)
  call void $PyEval_RestoreThread(ptr %state)
  ret void
}

; The alarm's thread. It sleeps for as long as nothing runs.
define void @tick(ptr %alarm) nounwind {
entry:
  %fields = load %Alarm, ptr %alarm
  %winding = extractvalue %Alarm %fields, 1
  %silent = extractvalue %Alarm %fields, 2
  br label %wait
wait:
  %wound = call i32 $PyThread_acquire_lock_timed(ptr %winding, i64 -1, i32 0)
  %timed_out = call i32 $PyThread_acquire_lock_timed(ptr %silent, i64 $PERIOD, i32 0)
  store atomic i64 1, ptr %alarm release, align 8
  br label %wait
}

define internal ptr @due_alarm(ptr %context) nounwind {
  %alarm_field = getelementptr i8, ptr %context, i64 $alarm
  %alarm = load ptr, ptr %alarm_field
  %flag = load atomic i64, ptr %alarm acquire, align 8
  %is_due = icmp ne i64 %flag, 0
  %result = select i1 %is_due, ptr %alarm, ptr null
  ret ptr %result
}

define internal void @wind(ptr %context) nounwind {
  %alarm = call ptr @due_alarm(ptr %context)
  %is_running = icmp eq ptr %alarm, null
  br i1 %is_running, label %done, label %due
due:
  %winding_field = getelementptr %Alarm, ptr %alarm, i64 0, i32 1
  %winding = load ptr, ptr %winding_field
  %is_brake = icmp eq ptr %winding, null  ; whose alarm has no thread, and stays due
  br i1 %is_brake, label %done, label %restart
restart:
  store atomic i64 0, ptr %alarm monotonic, align 8
  call void $PyThread_release_lock(ptr %winding)
  br label %done
done:
  ret void
}

define internal i64 @error_of(ptr %context) nounwind {
  %error_field = getelementptr i8, ptr %context, i64 $error
  %error = load atomic i64, ptr %error_field monotonic, align 8
  ret i64 %error
}

define internal void @stop(ptr %context) nounwind {
  %error_field = getelementptr i8, ptr %context, i64 $error
  store atomic i64 1, ptr %error_field monotonic, align 8
  ret void
}

; Runs Python's signal handlers. If one raises, the alarm stays due, so that all threads come here.
define i64 @attend(ptr %context) nounwind {
  %before = call i64 @error_of(ptr %context)
  %goes_on = icmp eq i64 %before, 0
  %state = call ptr $PyGILState_GetThisThreadState()
  %is_caller = icmp ne ptr %state, null
  %has_turn = and i1 %goes_on, %is_caller
  br i1 %has_turn, label %check, label %done
check:
  %held = call i32 $PyGILState_Ensure()
  %raised = call i32 $PyErr_CheckSignals()
  call void $PyGILState_Release(i32 %held)
  %is_quiet = icmp eq i32 %raised, 0
  br i1 %is_quiet, label %resume, label %interrupt
resume:
  call void @wind(ptr %context)
  br label %done
interrupt:
  call void @stop(ptr %context)
  br label %done
done:
  %error = call i64 @error_of(ptr %context)
  ret i64 %error
}

; What the caller does while it waits for a worker. A timed wait would take 16 ms on Windows.
define void @nap(ptr %context) nounwind {
  %alarm = call ptr @due_alarm(ptr %context)
  %is_running = icmp eq ptr %alarm, null
  br i1 %is_running, label %yield, label %attend
attend:
  %error = call i64 @attend(ptr %context)
  br label %yield
yield:
  %switched = call i32 $YIELD()
  ret void
}

define internal i64 @call_owner(ptr %context, ptr %method, i64 %first, i64 %second) nounwind {
  %owner_field = getelementptr i8, ptr %context, i64 $owner
  %owner = load ptr, ptr %owner_field
  %held = call i32 $PyGILState_Ensure()
  %result = call ptr (ptr, ptr, ptr, ...)
      $PyObject_CallMethod(ptr %owner, ptr %method, ptr @two_integers, i64 %first, i64 %second)
  call void $Py_DecRef(ptr %result)
  call void $PyGILState_Release(i32 %held)
  %has_raised = icmp eq ptr %result, null
  br i1 %has_raised, label %fail, label %done
fail:
  call void @stop(ptr %context)
  br label %done
done:
  %error = call i64 @error_of(ptr %context)
  ret i64 %error
}

define void @grow(ptr %context, i64 %slot, i64 %bytes) nounwind {
  %error = call i64 @call_owner(ptr %context, ptr @on_grow, i64 %slot, i64 %bytes)
  ret void
}

define i64 @device(ptr %context, i64 %words, i64 %count) nounwind {
  %error = call i64 @call_owner(ptr %context, ptr @on_command, i64 %words, i64 %count)
  ret i64 %error
}
