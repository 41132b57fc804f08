; The thread pool.
;
; A launch is cut into units, and each thread of its team gets a share: a run of units, as one word that holds its
; two ends. A thread claims half of what is left of a share at a time, from the front of its own and then from the back
; of the others'. The caller is thread 0, and the launch is over when every unit has run, whoever ran it.
;
; A worker reads the job only while it holds a claim, which keeps the launch from ending. So it may be arbitrarily late:
; whatever it manages to claim belongs to the job that it then reads.
;
; No launch fails for want of memory. The caller brings its own scratch, and lends that to a worker that can get none.

%Call = type {
  i64,  ; 0: the detail of a failed check
  ptr,  ; 1: a %Log, or null
  i64,  ; 2: the estimated cycles since @fusile_poll last ran
  i64,  ; 3: the time when it last looked for signals, or 0
  ptr,  ; 4: Python's state of this thread, if the GIL is released
  ptr   ; 5: the end of the caller's scratch memory, which the plan has made large enough for every launch
}
%Log = type { i64, i64, [0 x i64] }      ; capacity, count, the nanoseconds of each launch
%Scratch = type { ptr, i64 }             ; a block from the pool, its size
%Thread = type { i64, i64, [14 x i64], [8 x i64], [8 x i64] }  ; share, is asleep, handle and padding, mutex, condition

@threads = internal global ptr null, align 64  ; One %Thread each.
@thread_limit = internal global i64 1
@threads_started = internal global i64 1
@dismissed = internal global i64 0  ; Whether a worker ends when it would fall asleep.

; The job. Only the caller that holds @pool_taken writes it.
@job_kernel = internal global ptr null, align 64
@job_arguments = internal global ptr null
@job_programs = internal global i64 0
@job_piece = internal global i64 0
@job_units = internal global i64 0
@job_team = internal global i64 1
@job_scratch_bytes = internal global i64 0
@job_float_mode = internal global i64 0
@job_status = internal global i64 0

@units_left = internal global i64 0, align 64
@lent_scratch = internal global ptr null  ; The caller's, once it has no more use for it, and while no worker has it.
@pool_taken = internal global i64 0, align 64
@last_short_launch = internal global i64 0

; Set the number of threads, before the first launch and again in a forked child. With no memory, it is one.
define void @fusile_reset_threads(i64 %count) nounwind cold {
  %bytes = mul i64 %count, 256
  %threads = call ptr @fusile_acquire(i64 %bytes)
  call void @reset_threads(ptr %threads, i64 %count)
  ret void
}

; The same, given the memory for `count` of %Thread, or null.
define internal void @reset_threads(ptr %threads, i64 %count) nounwind cold {
entry:
  store i64 1, ptr @thread_limit
  store i64 1, ptr @threads_started
  store i64 0, ptr @dismissed
  store i64 0, ptr @pool_taken
  store ptr null, ptr @lent_scratch
  %bytes = mul i64 %count, 256
  %failed = icmp eq ptr %threads, null
  br i1 %failed, label %done, label %clear

clear:
  call ptr @memset(ptr %threads, i32 0, i64 %bytes)
  store ptr %threads, ptr @threads
  store i64 %count, ptr @thread_limit
  br label %done

done:
  ret void
}

; Run `kernel(arguments, begin, end, scratch)` over [0, programs), which takes about `work` cycles in all.
; A log gains the time at `position`. Returns 0, or -2 if a signal's handler raised.
define i64 @fusile_launch(ptr %call, ptr %kernel, ptr %arguments, i64 %programs, i64 %work, i64 %scratch_bytes,
                          i64 %position) nounwind {
entry:
  %cycles_field = getelementptr %Call, ptr %call, i64 0, i32 2
  %cycles = load i64, ptr %cycles_field
  %more_cycles = add i64 %cycles, %work
  store i64 %more_cycles, ptr %cycles_field
  %log_field = getelementptr %Call, ptr %call, i64 0, i32 1
  %log = load ptr, ptr %log_field
  %untimed = icmp eq ptr %log, null
  br i1 %untimed, label %plain, label %timed

plain:
  ; A loop's kernels are often a few instructions long, and need neither a second thread nor scratch memory.
  %is_short = icmp slt i64 %work, 16384
  %is_bare = icmp eq i64 %scratch_bytes, 0
  %is_small = and i1 %is_short, %is_bare
  br i1 %is_small, label %direct, label %arranged

direct:
  call void %kernel(ptr %arguments, i64 0, i64 %programs, ptr null)
  ret i64 0

arranged:
  %status = tail call i64 @launch(ptr %call, ptr %kernel, ptr %arguments, i64 %programs, i64 %work, i64 %scratch_bytes)
  ret i64 %status

timed:
  %start = call i64 @now()
  %timed_status = call i64 @launch(ptr %call, ptr %kernel, ptr %arguments, i64 %programs, i64 %work, i64 %scratch_bytes)
  %stop = call i64 @now()
  %capacity = load i64, ptr %log
  %count_field = getelementptr %Log, ptr %log, i64 0, i32 1
  %count = load i64, ptr %count_field
  %fits = icmp ult i64 %position, %capacity
  br i1 %fits, label %record, label %done

record:
  %elapsed = sub i64 %stop, %start
  %entry_field = getelementptr %Log, ptr %log, i64 0, i32 2, i64 %position
  %earlier = load i64, ptr %entry_field
  %total = add i64 %earlier, %elapsed
  store i64 %total, ptr %entry_field
  %next = add i64 %position, 1
  %is_last = icmp ugt i64 %next, %count
  %new_count = select i1 %is_last, i64 %next, i64 %count
  store i64 %new_count, ptr %count_field
  br label %done

done:
  ret i64 %timed_status
}

define internal i64 @launch(ptr %call, ptr %kernel, ptr %arguments, i64 %programs, i64 %work, i64 %scratch_bytes) nounwind {
entry:
  %scratch = alloca %Scratch
  %own_status = alloca i64
  %empty = icmp sle i64 %programs, 0
  br i1 %empty, label %done, label %count_cycles

count_cycles:
  ; They include this launch's, so a long launch polls, and so does one of many short ones.
  %cycles_field = getelementptr %Call, ptr %call, i64 0, i32 2
  %cycles = load i64, ptr %cycles_field
  %is_due = icmp uge i64 %cycles, 1048576
  br i1 %is_due, label %check_thread, label %prepare

check_thread:
  %polls = call i1 @may_poll(ptr %call)
  br i1 %polls, label %cut, label %prepare

cut:
  %short_piece = call i64 @piece_of(i64 %programs, i64 %work)
  br label %prepare

prepare:
  %poller = phi ptr [ null, %count_cycles ], [ null, %check_thread ], [ %call, %cut ]
  %piece = phi i64 [ %programs, %count_cycles ], [ %programs, %check_thread ], [ %short_piece, %cut ]
  %end_field = getelementptr %Call, ptr %call, i64 0, i32 5
  %scratch_end = load ptr, ptr %end_field
  %back = sub i64 0, %scratch_bytes
  %own = getelementptr i8, ptr %scratch_end, i64 %back
  ; A thread pays for itself from about 8,192 cycles on.
  %worthwhile = lshr i64 %work, 13
  %useful = call i64 @llvm.smin.i64(i64 %worthwhile, i64 %programs)
  %limit = load i64, ptr @thread_limit
  %team = call i64 @llvm.smin.i64(i64 %useful, i64 %limit)
  %parallel = icmp sgt i64 %team, 1
  br i1 %parallel, label %weigh, label %alone

weigh:
  %pays = call i1 @pool_pays(i64 %work)
  br i1 %pays, label %take_pool, label %alone

take_pool:
  ; A second caller does not queue: it has a core of its own to work on.
  %was_taken = atomicrmw xchg ptr @pool_taken, i64 1 acquire
  %ours = icmp eq i64 %was_taken, 0
  br i1 %ours, label %together, label %alone

together:
  store ptr %kernel, ptr @job_kernel
  store ptr %arguments, ptr @job_arguments
  store i64 %programs, ptr @job_programs
  store i64 %piece, ptr @job_piece
  store i64 %scratch_bytes, ptr @job_scratch_bytes
  store i64 0, ptr @job_status
  call void @save_float_mode(ptr @job_float_mode)
  %at_hand = insertvalue %Scratch poison, ptr %own, 0
  %sized = insertvalue %Scratch %at_hand, i64 %scratch_bytes, 1
  store %Scratch %sized, ptr %scratch
  call void @lead(ptr %poller, i64 %team, ptr %scratch)
  %team_status = load i64, ptr @job_status
  store atomic i64 0, ptr @pool_taken release, align 8
  br label %done

alone:
  store i64 0, ptr %own_status
  call void @run_pieces(ptr %poller, ptr %own_status, i64 %piece, ptr %kernel, ptr %arguments, i64 0, i64 %programs,
                        ptr %own)
  %lone_status = load i64, ptr %own_status
  br label %done

done:
  %status = phi i64 [ 0, %entry ], [ %team_status, %together ], [ %lone_status, %alone ]
  ret i64 %status
}

; Waking a worker costs the caller 10 microseconds, and the worker arrives some 50 later. A short launch is over by
; then, so it wakes nobody unless it closely follows another, which suggests that more will come.
define internal i1 @pool_pays(i64 %work) nounwind {
entry:
  %threads = load ptr, ptr @threads
  %asleep = getelementptr %Thread, ptr %threads, i64 1, i32 1
  %state = load atomic i64, ptr %asleep monotonic, align 8
  %awake = icmp eq i64 %state, 0
  %long = icmp sge i64 %work, 262144
  %surely = or i1 %awake, %long
  br i1 %surely, label %yes, label %check_clock

check_clock:
  %time = call i64 @now()
  %previous = atomicrmw xchg ptr @last_short_launch, i64 %time monotonic
  %gap = sub i64 %time, %previous
  ; The gap includes the launch before, which may have taken a nanosecond or two for each estimated cycle.
  %itself = shl i64 %work, 1
  %allowed = add i64 %itself, 150000
  %closely = icmp ult i64 %gap, %allowed
  ret i1 %closely

yes:
  ret i1 true
}

; The caller's part: deal out the shares, work, and wait for the units that others still hold.
define internal void @lead(ptr %poller, i64 %wanted, ptr %scratch) nounwind {
entry:
  %team = call i64 @start_threads(i64 %wanted)
  %programs = load i64, ptr @job_programs
  %finest = mul i64 %team, 16
  %units = call i64 @llvm.smin.i64(i64 %finest, i64 %programs)
  store i64 %units, ptr @job_units
  store atomic i64 %team, ptr @job_team monotonic, align 8
  store atomic i64 %units, ptr @units_left monotonic, align 8
  %threads = load ptr, ptr @threads
  br label %deal

deal:
  ; Last thread first, so that a thread that sees its share may wake those after it.
  %after = phi i64 [ %team, %entry ], [ %number, %deal ]
  %end = phi i64 [ %units, %entry ], [ %begin, %deal ]
  %number = sub i64 %after, 1
  %begin = call i64 @fraction(i64 %units, i64 %number, i64 %team)
  %high = shl i64 %end, 32
  %share = or i64 %high, %begin
  %thread = getelementptr %Thread, ptr %threads, i64 %number
  store atomic i64 %share, ptr %thread release, align 8
  %dealt = icmp eq i64 %number, 0
  br i1 %dealt, label %work, label %deal

work:
  fence seq_cst  ; Either a worker that is falling asleep sees its share, or its waker sees it asleep.
  call void @take_part(ptr %poller, i64 0, ptr %scratch)
  %own = load ptr, ptr %scratch
  store atomic ptr %own, ptr @lent_scratch release, align 8
  br label %wait

wait:
  %spins = phi i64 [ 0, %work ], [ %more_spins, %spin ], [ %more_spins, %yield ]
  %left = load atomic i64, ptr @units_left acquire, align 8
  %over = icmp eq i64 %left, 0
  br i1 %over, label %done, label %spin

spin:
  call void @relax()
  %more_spins = add i64 %spins, 1
  %long = icmp ugt i64 %spins, 4096
  br i1 %long, label %yield, label %wait

yield:
  call i32 @sched_yield()  ; The worker may be waiting for this very core.
  call i1 @goes_on(ptr %poller, ptr @job_status)
  br label %wait

done:
  store atomic ptr null, ptr @lent_scratch monotonic, align 8
  ret void
}

; Claim and run units until every share is empty. `poller` is the %Call, if this thread is to look for signals.
define internal void @take_part(ptr %poller, i64 %me, ptr %scratch) nounwind {
entry:
  %team = load atomic i64, ptr @job_team monotonic, align 8
  %threads = load ptr, ptr @threads
  ; Waking is a system call, so it spreads as a tree.
  %twice = shl i64 %me, 1
  %left_child = add i64 %twice, 1
  %right_child = add i64 %twice, 2
  call void @wake(i64 %left_child, i64 %team)
  call void @wake(i64 %right_child, i64 %team)
  br label %visit

visit:
  %step = phi i64 [ 0, %entry ], [ %next_step, %move_on ]
  %ran_before = phi i64 [ 0, %entry ], [ %ran, %move_on ]
  %unwrapped = add i64 %me, %step
  %owner = urem i64 %unwrapped, %team
  %place = getelementptr %Thread, ptr %threads, i64 %owner
  %own = icmp eq i64 %owner, %me
  br label %look

look:
  %ran = phi i64 [ %ran_before, %visit ], [ %ran, %claim ], [ %ran_after, %run ]
  %share = load atomic i64, ptr %place monotonic, align 8
  %begin = and i64 %share, u0xffffffff
  %end = lshr i64 %share, 32
  %empty = icmp eq i64 %begin, %end
  br i1 %empty, label %move_on, label %claim

claim:
  %left = sub i64 %end, %begin
  %kept = lshr i64 %left, 1
  %count = sub i64 %left, %kept
  %without_front = add i64 %share, %count
  %count_high = shl i64 %count, 32
  %without_back = sub i64 %share, %count_high
  %rest = select i1 %own, i64 %without_front, i64 %without_back
  %exchange = cmpxchg ptr %place, i64 %share, i64 %rest acquire monotonic
  %claimed = extractvalue { i64, i1 } %exchange, 1
  br i1 %claimed, label %run, label %look

run:
  %skipped = select i1 %own, i64 0, i64 %kept
  %first = add i64 %begin, %skipped
  call void @run_units(ptr %poller, i64 %first, i64 %count, ptr %scratch)
  %ran_after = add i64 %ran, %count
  br label %look

move_on:
  %next_step = add i64 %step, 1
  %more = icmp ult i64 %next_step, %team
  br i1 %more, label %visit, label %report

report:
  %before = atomicrmw sub ptr @units_left, i64 %ran release
  ret void
}

define internal void @run_units(ptr %poller, i64 %first, i64 %count, ptr %scratch) nounwind {
entry:
  %bytes = load i64, ptr @job_scratch_bytes
  %ready = call i1 @reserve(ptr %scratch, i64 %bytes)
  %own = load ptr, ptr %scratch
  br i1 %ready, label %run, label %borrow

borrow:
  call i32 @sched_yield()
  %lent = atomicrmw xchg ptr @lent_scratch, ptr null acquire
  %is_in_use = icmp eq ptr %lent, null
  br i1 %is_in_use, label %borrow, label %run

run:
  %block = phi ptr [ %own, %entry ], [ %lent, %borrow ]
  call void @load_float_mode(ptr @job_float_mode)
  %programs = load i64, ptr @job_programs
  %units = load i64, ptr @job_units
  %last = add i64 %first, %count
  %begin = call i64 @fraction(i64 %programs, i64 %first, i64 %units)
  %end = call i64 @fraction(i64 %programs, i64 %last, i64 %units)
  %kernel = load ptr, ptr @job_kernel
  %arguments = load ptr, ptr @job_arguments
  %piece = load i64, ptr @job_piece
  call void @run_pieces(ptr %poller, ptr @job_status, i64 %piece, ptr %kernel, ptr %arguments, i64 %begin, i64 %end,
                        ptr %block)
  br i1 %ready, label %done, label %give_back

give_back:
  store atomic ptr %block, ptr @lent_scratch release, align 8
  br label %done

done:
  ret void
}

; A worker's life: run what it is dealt, spin for 150 microseconds in case more comes, and then sleep.
define internal ptr @worker(ptr %argument) nounwind {
entry:
  %scratch = alloca %Scratch
  store %Scratch zeroinitializer, ptr %scratch
  %me = ptrtoint ptr %argument to i64
  %threads = load ptr, ptr @threads
  %thread = getelementptr %Thread, ptr %threads, i64 %me
  br label %idle

idle:
  %since = call i64 @now()
  br label %look

look:
  %spins = phi i64 [ 0, %idle ], [ %more_spins, %spin ], [ 0, %check_clock ]
  %dealt = call i1 @has_share(ptr %thread)
  br i1 %dealt, label %work, label %spin

work:
  call void @take_part(ptr null, i64 %me, ptr %scratch)
  br label %idle

spin:
  call void @relax()
  %more_spins = add i64 %spins, 1
  %briefly = icmp ult i64 %spins, 256
  br i1 %briefly, label %look, label %check_clock

check_clock:
  call i32 @sched_yield()
  %time = call i64 @now()
  %waited = sub i64 %time, %since
  %hopeful = icmp ult i64 %waited, 150000
  br i1 %hopeful, label %look, label %sleep

sleep:
  %block = load ptr, ptr %scratch
  call void @fusile_release(ptr %block)
  store %Scratch zeroinitializer, ptr %scratch
  %asleep = getelementptr %Thread, ptr %thread, i64 0, i32 1
  %mutex = getelementptr %Thread, ptr %thread, i64 0, i32 3
  %condition = getelementptr %Thread, ptr %thread, i64 0, i32 4
  call i32 @pthread_mutex_lock(ptr %mutex)
  %dismissed = load atomic i64, ptr @dismissed monotonic, align 8
  %stays = icmp eq i64 %dismissed, 0
  br i1 %stays, label %lie_down, label %leave

leave:
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret ptr null

lie_down:
  store atomic i64 1, ptr %asleep seq_cst, align 8
  %just_dealt = call i1 @has_share(ptr %thread)
  br i1 %just_dealt, label %rise, label %wait

wait:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %rise

rise:
  store atomic i64 0, ptr %asleep monotonic, align 8
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %idle
}

define internal i1 @has_share(ptr %thread) nounwind {
  %share = load atomic i64, ptr %thread seq_cst, align 8
  %begin = and i64 %share, u0xffffffff
  %end = lshr i64 %share, 32
  %some = icmp ne i64 %begin, %end
  ret i1 %some
}

define internal void @wake(i64 %number, i64 %team) nounwind {
entry:
  %needed = icmp ult i64 %number, %team
  br i1 %needed, label %look, label %done

look:
  %threads = load ptr, ptr @threads
  %asleep = getelementptr %Thread, ptr %threads, i64 %number, i32 1
  %state = load atomic i64, ptr %asleep seq_cst, align 8
  %awake = icmp eq i64 %state, 0
  br i1 %awake, label %done, label %signal

signal:
  %mutex = getelementptr %Thread, ptr %threads, i64 %number, i32 3
  %condition = getelementptr %Thread, ptr %threads, i64 %number, i32 4
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i64 0, ptr %asleep monotonic, align 8
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_signal(ptr %condition)
  br label %done

done:
  ret void
}

; Have `wanted` threads running, and return how many there are to use: fewer, if the system refuses to make more.
define internal i64 @start_threads(i64 %wanted) nounwind {
entry:
  br label %test

test:
  %number = load i64, ptr @threads_started
  %enough = icmp sge i64 %number, %wanted
  br i1 %enough, label %done, label %start

start:
  %threads = load ptr, ptr @threads
  %mutex = getelementptr %Thread, ptr %threads, i64 %number, i32 3
  %condition = getelementptr %Thread, ptr %threads, i64 %number, i32 4
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  %argument = inttoptr i64 %number to ptr
  %handle = getelementptr %Thread, ptr %threads, i64 %number, i32 2
  %error = call i32 @create_thread(ptr %handle, ptr @worker, ptr %argument)
  %refused = icmp ne i32 %error, 0
  br i1 %refused, label %done, label %count

count:
  %next = add i64 %number, 1
  store i64 %next, ptr @threads_started
  br label %test

done:
  %usable = phi i64 [ %wanted, %test ], [ %number, %start ]
  ret i64 %usable
}

; Make a %Scratch hold at least `bytes`, and say whether it does.
define internal i1 @reserve(ptr %scratch, i64 %bytes) nounwind {
entry:
  %size_field = getelementptr %Scratch, ptr %scratch, i64 0, i32 1
  %size = load i64, ptr %size_field
  %enough = icmp uge i64 %size, %bytes
  br i1 %enough, label %done, label %grow

grow:
  %old = load ptr, ptr %scratch
  call void @fusile_release(ptr %old)
  %new = call ptr @fusile_acquire(i64 %bytes)
  %granted = icmp ne ptr %new, null
  %new_size = select i1 %granted, i64 %bytes, i64 0
  store ptr %new, ptr %scratch
  store i64 %new_size, ptr %size_field
  ret i1 %granted

done:
  ret i1 true
}

; total * part / parts, for any total.
define internal i64 @fraction(i64 %total, i64 %part, i64 %parts) nounwind {
  %quotient = udiv i64 %total, %parts
  %remainder = urem i64 %total, %parts
  %whole = mul i64 %quotient, %part
  %scaled = mul i64 %remainder, %part
  %rest = udiv i64 %scaled, %parts
  %sum = add i64 %whole, %rest
  ret i64 %sum
}

; Nanoseconds, by the one clock that has the same number on every system.
define internal i64 @now() nounwind {
  %time = alloca [2 x i64]
  call i32 @timespec_get(ptr %time, i32 1)
  %seconds = load i64, ptr %time
  %nanoseconds_field = getelementptr i64, ptr %time, i64 1
  %nanoseconds = load i64, ptr %nanoseconds_field
  %scaled = mul i64 %seconds, 1000000000
  %sum = add i64 %scaled, %nanoseconds
  ret i64 %sum
}
