; The thread pool. pool.py, or an export's runtime.c, creates its memory and threads, and mirrors the
; two types below.
;
; A parallel loop is dealt out as one contiguous share for each thread, which keeps a thread on the
; same rows from one kernel to the next. A thread that finishes its share takes pieces of the
; others, so slow or late threads hold nobody up.
;
; A seat's state: 0 spinning, 1 asleep, 2 offered a loop, 3 working. The caller sits in seat 0.

%Context = type { ptr, ptr, i64 }  ; parallel, pool, threads
; next, end, state, semaphore, pool, number; padded so that seats share no cache line
%Seat = type { i64, i64, i64, ptr, ptr, i64, [10 x i64] }
; is busy, wait, wake, seats; then the loop in progress: context, task, closure, piece, team; nap
%Pool = type { i64, ptr, ptr, ptr, ptr, ptr, ptr, i64, i64, ptr }

define internal void @take_pieces(ptr %pool, i64 %thread) nounwind {
entry:
  %loop = load %Pool, ptr %pool
  %seats = extractvalue %Pool %loop, 3
  %context = extractvalue %Pool %loop, 4
  %task = extractvalue %Pool %loop, 5
  %closure = extractvalue %Pool %loop, 6
  %piece = extractvalue %Pool %loop, 7
  %team = extractvalue %Pool %loop, 8
  br label %visit
visit:
  %visited = phi i64 [0, %entry], [%one_more, %exhausted]
  %unwrapped = add i64 %thread, %visited
  %owner = urem i64 %unwrapped, %team
  %next = getelementptr %Seat, ptr %seats, i64 %owner, i32 0
  %end_field = getelementptr %Seat, ptr %seats, i64 %owner, i32 1
  %end = load i64, ptr %end_field
  br label %look
look:
  ; Looking first spares a write to a line that another core owns.
  %seen = load atomic i64, ptr %next monotonic, align 8
  %may_have_more = icmp slt i64 %seen, %end
  br i1 %may_have_more, label %claim, label %exhausted
claim:
  %begin = atomicrmw add ptr %next, i64 %piece monotonic
  %has_more = icmp slt i64 %begin, %end
  br i1 %has_more, label %run, label %exhausted
run:
  %full_stop = add i64 %begin, %piece
  %stop = call i64 @llvm.smin.i64(i64 %full_stop, i64 %end)
  call void %task(ptr %context, ptr %closure, i64 %begin, i64 %stop, i64 %thread)
  br label %look
exhausted:
  %one_more = add i64 %visited, 1
  %is_done = icmp eq i64 %one_more, %team
  br i1 %is_done, label %done, label %visit
done:
  ret void
}

define void @${PREFIX}parallel(ptr %context, ptr %task, ptr %closure, i64 %count) nounwind {
entry:
  %settings = load %Context, ptr %context
  %pool = extractvalue %Context %settings, 1
  %threads = extractvalue %Context %settings, 2
  %team = call i64 @llvm.smin.i64(i64 %threads, i64 %count)
  %wants_help = icmp sgt i64 %team, 1
  br i1 %wants_help, label %acquire, label %alone
acquire:
  ; While another caller has the workers, the cores are busy anyway.
  %was_busy = atomicrmw xchg ptr %pool, i64 1 acquire
  %is_ours = icmp eq i64 %was_busy, 0
  br i1 %is_ours, label %publish, label %alone
alone:
  call void %task(ptr %context, ptr %closure, i64 0, i64 %count, i64 0)
  ret void
publish:
  %pieces = mul i64 %team, 32
  %share = sdiv i64 %count, %pieces
  %piece = call i64 @llvm.smax.i64(i64 %share, i64 1)
  %fixed = load %Pool, ptr %pool
  %wake = extractvalue %Pool %fixed, 2
  %seats = extractvalue %Pool %fixed, 3
  %yield = extractvalue %Pool %fixed, 9
  %context_field = getelementptr %Pool, ptr %pool, i64 0, i32 4
  store ptr %context, ptr %context_field
  %task_field = getelementptr %Pool, ptr %pool, i64 0, i32 5
  store ptr %task, ptr %task_field
  %closure_field = getelementptr %Pool, ptr %pool, i64 0, i32 6
  store ptr %closure, ptr %closure_field
  %piece_field = getelementptr %Pool, ptr %pool, i64 0, i32 7
  store i64 %piece, ptr %piece_field
  %team_field = getelementptr %Pool, ptr %pool, i64 0, i32 8
  store i64 %team, ptr %team_field
  br label %deal
deal:
  %dealt = phi i64 [0, %publish], [%dealt_next, %deal]
  %begin = phi i64 [0, %publish], [%end, %deal]
  %dealt_next = add i64 %dealt, 1
  %scaled = mul i64 %dealt_next, %count
  %end = udiv i64 %scaled, %team
  %next_field = getelementptr %Seat, ptr %seats, i64 %dealt, i32 0
  store i64 %begin, ptr %next_field
  %end_field = getelementptr %Seat, ptr %seats, i64 %dealt, i32 1
  store i64 %end, ptr %end_field
  %all_dealt = icmp eq i64 %dealt_next, %team
  br i1 %all_dealt, label %offer, label %deal
offer:
  %invited = phi i64 [1, %deal], [%invited_next, %offered]
  %offer_field = getelementptr %Seat, ptr %seats, i64 %invited, i32 2
  %before = atomicrmw xchg ptr %offer_field, i64 2 acq_rel
  %was_asleep = icmp eq i64 %before, 1
  br i1 %was_asleep, label %rouse, label %offered
rouse:
  %semaphore_field = getelementptr %Seat, ptr %seats, i64 %invited, i32 3
  %semaphore = load ptr, ptr %semaphore_field
  call void %wake(ptr %semaphore)
  br label %offered
offered:
  %invited_next = add i64 %invited, 1
  %all_invited = icmp eq i64 %invited_next, %team
  br i1 %all_invited, label %work, label %offer
work:
  call void @take_pieces(ptr %pool, i64 0)
  br label %withdraw
withdraw:
  ; A worker that has not accepted yet is not waited for.
  %dismissed = phi i64 [1, %work], [%dismissed_next, %finished]
  %state = getelementptr %Seat, ptr %seats, i64 %dismissed, i32 2
  %withdrawn = cmpxchg ptr %state, i64 2, i64 0 acq_rel acquire
  br label %join
join:
  %spins = phi i64 [0, %withdraw], [%spins_next, %spin], [%spins, %nap]
  %now = load atomic i64, ptr %state acquire, align 8
  %is_working = icmp eq i64 %now, 3
  br i1 %is_working, label %linger, label %finished
linger:
  %is_patient = icmp slt i64 %spins, $SPINS
  br i1 %is_patient, label %spin, label %nap
spin:
  $RELAX
  %spins_next = add i64 %spins, 1
  br label %join
nap:
  ; The worker may need this very core.
  call void %yield(ptr %context)
  br label %join
finished:
  %dismissed_next = add i64 %dismissed, 1
  %all_dismissed = icmp eq i64 %dismissed_next, %team
  br i1 %all_dismissed, label %release, label %withdraw
release:
  store atomic i64 0, ptr %pool release, align 8
  ret void
}

define void @${PREFIX}worker(ptr %seat) nounwind {
entry:
  %state = getelementptr %Seat, ptr %seat, i64 0, i32 2
  %fields = load %Seat, ptr %seat
  %semaphore = extractvalue %Seat %fields, 3
  %pool = extractvalue %Seat %fields, 4
  %thread = extractvalue %Seat %fields, 5
  %wait_field = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %wait = load ptr, ptr %wait_field
  br label %poll
poll:
  %spins = phi i64 [0, %entry], [%spins_next, %spin], [0, %accept], [0, %work], [0, %doze], [0, %sleep]
  %now = load atomic i64, ptr %state monotonic, align 8
  %is_offered = icmp eq i64 %now, 2
  br i1 %is_offered, label %accept, label %linger
accept:
  %accepting = cmpxchg ptr %state, i64 2, i64 3 acq_rel monotonic
  %accepted = extractvalue { i64, i1 } %accepting, 1
  br i1 %accepted, label %work, label %poll
work:
  call void @take_pieces(ptr %pool, i64 %thread)
  store atomic i64 0, ptr %state release, align 8
  br label %poll
linger:
  %is_patient = icmp slt i64 %spins, $SPINS
  br i1 %is_patient, label %spin, label %doze
spin:
  $RELAX
  %spins_next = add i64 %spins, 1
  br label %poll
doze:
  %dozing = cmpxchg ptr %state, i64 0, i64 1 acq_rel monotonic
  %is_asleep = extractvalue { i64, i1 } %dozing, 1
  br i1 %is_asleep, label %sleep, label %poll
sleep:
  %woken = call i32 %wait(ptr %semaphore, i64 -1, i32 0)
  %is_dismissed = icmp slt i32 %woken, 0
  br i1 %is_dismissed, label %leave, label %poll
leave:
  ret void
}
