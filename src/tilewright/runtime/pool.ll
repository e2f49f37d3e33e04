; The thread pool. pool.py, or an export's runtime.c, gives it memory and threads, and only this file
; knows its layout. A name after a dollar sign is a constant of pool.py, or the offset of a field of
; the context.
;
; A caller takes one of the pool's boards, and posts its loop there. The loop names its team: the
; caller, whose rank is 0, and a range of the workers, who watch the boards. Each rank works out its
; own contiguous share of the tasks, which keeps a thread on the same rows from one kernel to the
; next, and then takes pieces of the others'. The caller waits for tasks, never for threads, so those
; that are late hold nobody up. Sleepers are woken, and finished tasks are counted, along trees.
;
; A board numbers the tasks of all its loops in one series. So what an earlier loop left in a share
; needs no clearing, and a worker that comes after its loop has ended finds nothing to claim.

; The padding gives whatever is written its own 128 bytes, since cores fetch lines in pairs.
%Counter = type { i64, [15 x i64] }
; the number after its last task, or 0 while it is rewritten; that of its first; context, task,
; closure; the team's size; the seat of rank 1
%Loop = type { i64, i64, ptr, ptr, ptr, i64, i64 }
%Board = type { %Loop, [9 x i64], %Counter }  ; the last counts the finished tasks
%Share = type { %Counter, %Counter }  ; the next task to claim; a tally of finished ones
; is asleep, semaphore, pool, number; for each board, the share of the rank that has this number
%Seat = type { i64, ptr, ptr, i64, [12 x i64], [64 x %Share] }
; wait, wake, nap, cores, workers, the most callers at once; a bit for each board that is taken;
; the boards; the seats, of which the first has no worker
%Pool = type { ptr, ptr, ptr, i64, i64, i64, [10 x i64], %Counter, [64 x %Board], [0 x %Seat] }
; One thread's part in a loop: its copy of the loop; pool, board, rank
%Part = type { %Loop, ptr, i64, i64 }

; Setting up

define i64 @${PREFIX}bytes(i64 %threads) nounwind {
  %end = getelementptr %Pool, ptr null, i64 0, i32 9, i64 %threads
  %size = ptrtoint ptr %end to i64
  %with_room_to_align = add i64 %size, 127
  ret i64 %with_room_to_align
}

; Gives the pool, which lies within that many bytes of zeros.
define ptr @${PREFIX}create(ptr %memory, ptr %wait, ptr %wake, ptr %nap, i64 %cores) nounwind {
  %beyond = getelementptr i8, ptr %memory, i64 127
  %pool = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -128)
  store ptr %wait, ptr %pool
  %wake_field = getelementptr %Pool, ptr %pool, i64 0, i32 1
  store ptr %wake, ptr %wake_field
  %nap_field = getelementptr %Pool, ptr %pool, i64 0, i32 2
  store ptr %nap, ptr %nap_field
  %cores_field = getelementptr %Pool, ptr %pool, i64 0, i32 3
  store i64 %cores, ptr %cores_field
  ret ptr %pool
}

; Gives the seat for a thread that is to run `worker`. Seats are added in order, from 1.
define ptr @${PREFIX}add_seat(ptr %pool, i64 %number, ptr %semaphore) nounwind {
  %seat = getelementptr %Pool, ptr %pool, i64 0, i32 9, i64 %number
  %semaphore_field = getelementptr %Seat, ptr %seat, i64 0, i32 1
  store ptr %semaphore, ptr %semaphore_field
  %pool_field = getelementptr %Seat, ptr %seat, i64 0, i32 2
  store ptr %pool, ptr %pool_field
  %number_field = getelementptr %Seat, ptr %seat, i64 0, i32 3
  store i64 %number, ptr %number_field
  %workers_field = getelementptr %Pool, ptr %pool, i64 0, i32 4
  store atomic i64 %number, ptr %workers_field release, align 8
  ret ptr %seat
}

define i64 @${PREFIX}most_callers(ptr %pool) nounwind {
  %field = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %callers = load atomic i64, ptr %field seq_cst, align 8
  ret i64 %callers
}

; A thread's part in a loop

; The number of the first task of a share, or the loop's end for a share beyond the team.
define internal i64 @boundary(ptr %part, i64 %share) nounwind {
  %loop = load %Loop, ptr %part
  %end = extractvalue %Loop %loop, 0
  %start = extractvalue %Loop %loop, 1
  %team = extractvalue %Loop %loop, 5
  %count = sub i64 %end, %start
  %earlier = call i64 @llvm.smin.i64(i64 %share, i64 %team)
  %scaled = mul i64 %earlier, %count
  %offset = udiv i64 %scaled, %team
  %number = add i64 %start, %offset
  ret i64 %number
}

; Wakes the ranks that are this one's children in a tree.
define internal void @wake_children(ptr %part, i64 %parent) nounwind {
entry:
  %fields = load %Part, ptr %part
  %team = extractvalue %Part %fields, 0, 5
  %first_seat = extractvalue %Part %fields, 0, 6
  %pool = extractvalue %Part %fields, 1
  ; A child is counted among the workers, so its rank is one more.
  %first = mul i64 %parent, $BRANCHES
  %full_end = add i64 %first, $BRANCHES
  %helpers = sub i64 %team, 1
  %end = call i64 @llvm.smin.i64(i64 %full_end, i64 %helpers)
  br label %visit
visit:
  %child = phi i64 [%first, %entry], [%sibling, %look], [%sibling, %clear], [%sibling, %rouse]
  %sibling = add i64 %child, 1
  %has_more = icmp slt i64 %child, %end
  br i1 %has_more, label %look, label %done
look:
  %number = add i64 %first_seat, %child
  %seat = getelementptr %Pool, ptr %pool, i64 0, i32 9, i64 %number
  %seen = load atomic i64, ptr %seat seq_cst, align 8
  %may_sleep = icmp ne i64 %seen, 0
  br i1 %may_sleep, label %clear, label %visit
clear:
  %before = atomicrmw xchg ptr %seat, i64 0 seq_cst
  %was_asleep = icmp ne i64 %before, 0
  br i1 %was_asleep, label %rouse, label %visit
rouse:
  %semaphore_field = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %semaphore = load ptr, ptr %semaphore_field
  %wake_field = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %wake = load ptr, ptr %wake_field
  call void %wake(ptr %semaphore)
  br label %visit
done:
  ret void
}

; Runs pieces of a share until it has none left, and gives the number of their tasks.
define internal i64 @take_pieces(ptr %part, i64 %share) nounwind {
entry:
  %fields = load %Part, ptr %part
  %start = extractvalue %Part %fields, 0, 1
  %context = extractvalue %Part %fields, 0, 2
  %task = extractvalue %Part %fields, 0, 3
  %closure = extractvalue %Part %fields, 0, 4
  %pool = extractvalue %Part %fields, 1
  %board = extractvalue %Part %fields, 2
  %rank = extractvalue %Part %fields, 3
  %following = add i64 %share, 1
  %first = call i64 @boundary(ptr %part, i64 %share)
  %end = call i64 @boundary(ptr %part, i64 %following)
  %length = sub i64 %end, %first
  %least = udiv i64 %length, $FINEST
  %next = getelementptr %Pool, ptr %pool, i64 0, i32 9, i64 %share, i32 5, i64 %board, i32 0
  ; A worker also wakes the children of one that is late. The caller would end up waking them all.
  %is_worker = icmp ne i64 %rank, 0
  %is_own = icmp eq i64 %rank, %share
  %may_wake = or i1 %is_worker, %is_own
  br label %look
look:
  %taken = phi i64 [0, %entry], [%taken, %claim], [%more_taken, %run]
  %seen = load atomic i64, ptr %next monotonic, align 8
  %begin = call i64 @llvm.smax.i64(i64 %seen, i64 %first)
  %left = sub i64 %end, %begin
  %has_more = icmp sgt i64 %left, 0
  br i1 %has_more, label %claim, label %done
claim:
  %others = sub i64 %left, 1
  %extra = udiv i64 %others, $PIECES
  %fraction = add i64 %extra, 1
  %full_piece = call i64 @llvm.smax.i64(i64 %fraction, i64 %least)
  %piece = call i64 @llvm.smin.i64(i64 %full_piece, i64 %left)
  %stop = add i64 %begin, %piece
  %claiming = cmpxchg ptr %next, i64 %seen, i64 %stop monotonic monotonic
  %is_claimed = extractvalue { i64, i1 } %claiming, 1
  br i1 %is_claimed, label %claimed, label %look
claimed:
  %is_first = icmp eq i64 %taken, 0
  %wakes = and i1 %is_first, %may_wake
  br i1 %wakes, label %wake, label %run
wake:
  call void @wake_children(ptr %part, i64 %share)
  br label %run
run:
  %from = sub i64 %begin, %start
  %to = sub i64 %stop, %start
  call void %task(ptr %context, ptr %closure, i64 %from, i64 %to, i64 %rank)
  %more_taken = add i64 %taken, %piece
  br label %look
done:
  ret i64 %taken
}

; Counts finished tasks of a share. Neighbouring shares have a tally together, as have neighbouring
; tallies, and whoever completes one passes it up. A tally lies with the second of its branches.
define internal void @report(ptr %part, i64 %share, i64 %taken) nounwind {
entry:
  %fields = load %Part, ptr %part
  %team = extractvalue %Part %fields, 0, 5
  %pool = extractvalue %Part %fields, 1
  %board = extractvalue %Part %fields, 2
  br label %climb
climb:
  %branch = phi i64 [1, %entry], [%span, %group], [%span, %complete]
  %count = phi i64 [%taken, %entry], [%count, %group], [%total, %complete]
  %span = mul i64 %branch, $BRANCHES
  %is_below_root = icmp slt i64 %span, %team
  br i1 %is_below_root, label %group, label %root
group:
  %place = urem i64 %share, %span
  %first = sub i64 %share, %place
  %second = add i64 %first, %branch
  %has_branches = icmp slt i64 %second, %team
  br i1 %has_branches, label %add, label %climb
add:
  %following = add i64 %first, %span
  %begin = call i64 @boundary(ptr %part, i64 %first)
  %end = call i64 @boundary(ptr %part, i64 %following)
  %total = sub i64 %end, %begin
  %tally = getelementptr %Pool, ptr %pool, i64 0, i32 9, i64 %second, i32 5, i64 %board, i32 1
  %before = atomicrmw add ptr %tally, i64 %count acq_rel
  %after = add i64 %before, %count
  %is_complete = icmp eq i64 %after, %total
  br i1 %is_complete, label %complete, label %done
complete:
  store atomic i64 0, ptr %tally monotonic, align 8
  br label %climb
root:
  %finished = getelementptr %Pool, ptr %pool, i64 0, i32 8, i64 %board, i32 2
  %earlier = atomicrmw add ptr %finished, i64 %count release
  br label %done
done:
  ret void
}

define internal i1 @is_finished(ptr %part) nounwind {
  %fields = load %Part, ptr %part
  %end = extractvalue %Part %fields, 0, 0
  %pool = extractvalue %Part %fields, 1
  %board = extractvalue %Part %fields, 2
  %field = getelementptr %Pool, ptr %pool, i64 0, i32 8, i64 %board, i32 2
  %finished = load atomic i64, ptr %field acquire, align 8
  %is_finished = icmp eq i64 %finished, %end
  ret i1 %is_finished
}

; Takes the thread's own share, and then others. A worker looks at those 1, 2, 4... beyond the last
; that had work, since all looking at all would flood the caches. Only the caller misses none.
define internal void @take_shares(ptr %part) nounwind {
entry:
  %fields = load %Part, ptr %part
  %team = extractvalue %Part %fields, 0, 5
  %rank = extractvalue %Part %fields, 3
  %is_caller = icmp eq i64 %rank, 0
  br label %visit
visit:
  %origin = phi i64 [%rank, %entry], [%next_origin, %proceed], [%next_origin, %check]
  %distance = phi i64 [0, %entry], [%next_distance, %proceed], [%next_distance, %check]
  %unwrapped = add i64 %origin, %distance
  %share = urem i64 %unwrapped, %team
  %taken = call i64 @take_pieces(ptr %part, i64 %share)
  %had_work = icmp ne i64 %taken, 0
  br i1 %had_work, label %found, label %missed
found:
  call void @report(ptr %part, i64 %share, i64 %taken)
  br label %moved
missed:
  %doubling = call i64 @llvm.smax.i64(i64 %distance, i64 1)
  %stride = select i1 %is_caller, i64 1, i64 %doubling
  %further = add i64 %distance, %stride
  br label %moved
moved:
  %next_origin = phi i64 [%share, %found], [%origin, %missed]
  %next_distance = phi i64 [1, %found], [%further, %missed]
  %has_more = icmp slt i64 %next_distance, %team
  br i1 %has_more, label %proceed, label %done
proceed:
  br i1 %is_caller, label %check, label %visit
check:
  %is_finished = call i1 @is_finished(ptr %part)
  br i1 %is_finished, label %done, label %visit
done:
  ret void
}

; The caller

; Gives the bits of the boards that others had. The caller's is the lowest that is clear, if any is.
define internal i64 @take_board(ptr %pool) nounwind {
entry:
  %taken = getelementptr %Pool, ptr %pool, i64 0, i32 7
  br label %try
try:
  %others = load atomic i64, ptr %taken monotonic, align 8
  %carried = add i64 %others, 1
  %with_ours = or i64 %others, %carried
  %taking = cmpxchg ptr %taken, i64 %others, i64 %with_ours acquire monotonic
  %is_taken = extractvalue { i64, i1 } %taking, 1
  br i1 %is_taken, label %compare, label %try
compare:
  ; Workers watch this many boards. It seldom changes, so it stays in their caches.
  %callers = call i64 @llvm.ctpop.i64(i64 %with_ours)
  %most = call i64 @${PREFIX}most_callers(ptr %pool)
  %is_more = icmp sgt i64 %callers, %most
  br i1 %is_more, label %raise, label %done
raise:
  %most_field = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %before = atomicrmw max ptr %most_field, i64 %callers seq_cst
  br label %done
done:
  ret i64 %others
}

; The first seat and the number of the workers for a board. The callers of the moment divide them
; evenly, but for those whose cores they need themselves. Where ranges overlap as callers come and
; go, a worker is merely late for one loop.
define internal { i64, i64 } @fair_share(ptr %pool, i64 %board, i64 %others) nounwind {
  %cores_field = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %cores = load i64, ptr %cores_field
  %workers_field = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %workers = load atomic i64, ptr %workers_field acquire, align 8
  %rivals = call i64 @llvm.ctpop.i64(i64 %others)
  %callers = add i64 %rivals, 1
  %other_cores = sub i64 %cores, 1
  %room = call i64 @llvm.smax.i64(i64 %other_cores, i64 %workers)
  %room_left = call i64 @llvm.usub.sat.i64(i64 %room, i64 %rivals)
  %free = call i64 @llvm.smin.i64(i64 %workers, i64 %room_left)
  %scaled_begin = mul i64 %board, %free
  %scaled_end = add i64 %scaled_begin, %free
  %begin = udiv i64 %scaled_begin, %callers
  %end = udiv i64 %scaled_end, %callers
  %first_seat = add i64 %begin, 1
  %count = sub i64 %end, %begin
  %with_seat = insertvalue { i64, i64 } poison, i64 %first_seat, 0
  %range = insertvalue { i64, i64 } %with_seat, i64 %count, 1
  ret { i64, i64 } %range
}

; Posts the part's loop, and returns when all its tasks are finished.
define internal void @lead(ptr %part) nounwind {
entry:
  %fields = load %Part, ptr %part
  %loop = extractvalue %Part %fields, 0
  %end = extractvalue %Loop %loop, 0
  %context = extractvalue %Loop %loop, 2
  %pool = extractvalue %Part %fields, 1
  %board = extractvalue %Part %fields, 2
  %posted = getelementptr %Pool, ptr %pool, i64 0, i32 8, i64 %board
  store atomic i64 0, ptr %posted monotonic, align 8
  fence release
  %unready = insertvalue %Loop %loop, i64 0, 0
  store %Loop %unready, ptr %posted
  store atomic i64 %end, ptr %posted seq_cst, align 8
  call void @take_shares(ptr %part)
  br label %join
join:
  %spins = phi i64 [0, %entry], [%spins_next, %spin], [%spins, %nap]
  %is_finished = call i1 @is_finished(ptr %part)
  br i1 %is_finished, label %done, label %linger
linger:
  %is_patient = icmp slt i64 %spins, $SPINS
  br i1 %is_patient, label %spin, label %nap
spin:
  $RELAX
  %spins_next = add i64 %spins, 1
  br label %join
nap:
  ; A worker may need this very core.
  %nap_field = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %yield = load ptr, ptr %nap_field
  call void %yield(ptr %context)
  br label %join
done:
  ret void
}

define void @${PREFIX}parallel(ptr %context, ptr %task, ptr %closure, i64 %count) nounwind {
entry:
  %part = alloca %Part
  %pool_field = getelementptr i8, ptr %context, i64 $pool
  %pool = load ptr, ptr %pool_field
  %threads_field = getelementptr i8, ptr %context, i64 $threads
  %threads = load i64, ptr %threads_field
  %wanted = call i64 @llvm.smin.i64(i64 %threads, i64 %count)
  %wants_help = icmp sgt i64 %wanted, 1
  br i1 %wants_help, label %enter, label %outside
enter:
  %others = call i64 @take_board(ptr %pool)
  %free = xor i64 %others, -1
  %has_board = icmp ne i64 %free, 0
  br i1 %has_board, label %divide, label %outside
outside:
  call void %task(ptr %context, ptr %closure, i64 0, i64 %count, i64 0)
  ret void
divide:
  %board = call i64 @llvm.cttz.i64(i64 %free, i1 true)
  %range = call { i64, i64 } @fair_share(ptr %pool, i64 %board, i64 %others)
  %first_seat = extractvalue { i64, i64 } %range, 0
  %helpers = extractvalue { i64, i64 } %range, 1
  %has_help = icmp sgt i64 %helpers, 0
  br i1 %has_help, label %together, label %alone
alone:
  ; It keeps the board, so that the others count it.
  call void %task(ptr %context, ptr %closure, i64 0, i64 %count, i64 0)
  br label %leave
together:
  %available = add i64 %helpers, 1
  %team = call i64 @llvm.smin.i64(i64 %wanted, i64 %available)
  %finished = getelementptr %Pool, ptr %pool, i64 0, i32 8, i64 %board, i32 2
  %start = load atomic i64, ptr %finished monotonic, align 8
  %end = add i64 %start, %count
  %with_end = insertvalue %Part zeroinitializer, i64 %end, 0, 0
  %with_start = insertvalue %Part %with_end, i64 %start, 0, 1
  %with_context = insertvalue %Part %with_start, ptr %context, 0, 2
  %with_task = insertvalue %Part %with_context, ptr %task, 0, 3
  %with_closure = insertvalue %Part %with_task, ptr %closure, 0, 4
  %with_team = insertvalue %Part %with_closure, i64 %team, 0, 5
  %with_seat = insertvalue %Part %with_team, i64 %first_seat, 0, 6
  %with_pool = insertvalue %Part %with_seat, ptr %pool, 1
  %with_board = insertvalue %Part %with_pool, i64 %board, 2
  store %Part %with_board, ptr %part
  call void @lead(ptr %part)
  br label %leave
leave:
  %bit = shl i64 1, %board
  %taken = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %before = atomicrmw sub ptr %taken, i64 %bit release
  ret void
}

; A worker

; Fills in the part if a board has a new loop whose team has this seat. `seen` has the end of the
; last loop that the worker read on each board.
define internal i1 @find_loop(ptr %pool, i64 %number, ptr %seen, ptr %part) nounwind {
entry:
  %boards = call i64 @${PREFIX}most_callers(ptr %pool)
  br label %visit
visit:
  %board = phi i64 [0, %entry], [%following, %look], [%following, %read], [%following, %consider]
  %following = add i64 %board, 1
  %has_more = icmp slt i64 %board, %boards
  br i1 %has_more, label %look, label %none
look:
  %posted = getelementptr %Pool, ptr %pool, i64 0, i32 8, i64 %board
  %end = load atomic i64, ptr %posted seq_cst, align 8
  %last_field = getelementptr i64, ptr %seen, i64 %board
  %last = load i64, ptr %last_field
  %is_new = icmp sgt i64 %end, %last
  br i1 %is_new, label %read, label %visit
read:
  %loop = load %Loop, ptr %posted
  fence acquire
  %end_again = load atomic i64, ptr %posted monotonic, align 8
  %is_whole = icmp eq i64 %end_again, %end
  br i1 %is_whole, label %consider, label %visit
consider:
  store i64 %end, ptr %last_field
  %team = extractvalue %Loop %loop, 5
  %first_seat = extractvalue %Loop %loop, 6
  %place = sub i64 %number, %first_seat
  %helpers = sub i64 %team, 1
  %is_member = icmp ult i64 %place, %helpers
  br i1 %is_member, label %found, label %visit
found:
  %rank = add i64 %place, 1
  %with_loop = insertvalue %Part poison, %Loop %loop, 0
  %with_pool = insertvalue %Part %with_loop, ptr %pool, 1
  %with_board = insertvalue %Part %with_pool, i64 %board, 2
  %with_rank = insertvalue %Part %with_board, i64 %rank, 3
  store %Part %with_rank, ptr %part
  ret i1 true
none:
  ret i1 false
}

; It returns when `wait` gives a negative number.
define void @${PREFIX}worker(ptr %seat) nounwind {
entry:
  %part = alloca %Part
  %seen = alloca [64 x i64]
  store [64 x i64] zeroinitializer, ptr %seen
  %semaphore_field = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %semaphore = load ptr, ptr %semaphore_field
  %pool_field = getelementptr %Seat, ptr %seat, i64 0, i32 2
  %pool = load ptr, ptr %pool_field
  %number_field = getelementptr %Seat, ptr %seat, i64 0, i32 3
  %number = load i64, ptr %number_field
  %wait = load ptr, ptr %pool
  br label %poll
poll:
  %spins = phi i64 [0, %entry], [%spins_next, %spin], [0, %work], [0, %awake]
  %has_loop = call i1 @find_loop(ptr %pool, i64 %number, ptr %seen, ptr %part)
  br i1 %has_loop, label %work, label %linger
work:
  call void @take_shares(ptr %part)
  br label %poll
linger:
  %is_patient = icmp slt i64 %spins, $SPINS
  br i1 %is_patient, label %spin, label %doze
spin:
  $RELAX
  %spins_next = add i64 %spins, 1
  br label %poll
doze:
  ; Either the last look finds a loop that is posted now, or its team finds this one asleep.
  store atomic i64 1, ptr %seat seq_cst, align 8
  %has_late_loop = call i1 @find_loop(ptr %pool, i64 %number, ptr %seen, ptr %part)
  br i1 %has_late_loop, label %rise, label %sleep
rise:
  ; If another has cleared the flag, its signal must still be taken.
  %flag = atomicrmw xchg ptr %seat, i64 0 seq_cst
  %is_signalled = icmp eq i64 %flag, 0
  br i1 %is_signalled, label %sleep, label %work
sleep:
  %woken = call i32 %wait(ptr %semaphore, i64 -1, i32 0)
  %is_dismissed = icmp slt i32 %woken, 0
  br i1 %is_dismissed, label %leave, label %awake
awake:
  br i1 %has_late_loop, label %work, label %poll
leave:
  ret void
}
