; The runtime's life in a process that is not Python's: its start, a call, fork, and the end.

declare i32 @pthread_once(ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_sigmask(i32, ptr, ptr)
declare i32 @sigfillset(ptr)
declare i32 @sigdelset(ptr, i32)
; These are what `pthread_atfork` and a C compiler's start files call. A bare linker has neither.
declare i32 @__register_atfork(ptr, ptr, ptr, ptr)
declare void @__cxa_finalize(ptr)

@once = internal global i32 0
@start_status = internal global i64 1  ; Until it is known.
@most_bytes = internal global i64 0
; Never freed, since another thread may be in a call while the process exits. Only the pages in use take memory.
@thread_table = internal global [1024 x %Thread] zeroinitializer, align 64
@at_unload = internal constant ptr @stop, section ".fini_array", align 8

; Returns 0, or -3 if this CPU cannot run the kernels.
define i64 @fusile_start() nounwind {
entry:
  %status = load atomic i64, ptr @start_status acquire, align 8
  %is_known = icmp sle i64 %status, 0
  br i1 %is_known, label %known, label %first

known:
  ret i64 %status

first:
  call i32 @pthread_once(ptr @once, ptr @start)
  %found = load atomic i64, ptr @start_status acquire, align 8
  ret i64 %found
}

define internal void @start() nounwind cold {
entry:
  %is_supported = call i1 @cpu_is_supported()
  br i1 %is_supported, label %set_up, label %done

set_up:
  %memory = call i64 @fusile_total_memory(ptr @nothing)
  %eighth = lshr i64 %memory, 3
  %retained = call i64 @llvm.smin.i64(i64 %eighth, i64 u0x40000000)
  store i64 %retained, ptr @fusile_retain_limit
  %swap = call i64 @swap_bytes()
  %most = add i64 %memory, %swap
  store i64 %most, ptr @most_bytes
  %wanted = call i64 @fusile_thread_count(ptr @nothing)
  %error = call i32 @__register_atfork(ptr @dismiss_workers, ptr null, ptr @forget_workers, ptr @once)
  %survives_fork = icmp eq i32 %error, 0
  %count = select i1 %survives_fork, i64 %wanted, i64 1
  call void @reset_threads(ptr @thread_table, i64 %count)
  br label %done

done:
  %status = phi i64 [ -3, %entry ], [ 0, %set_up ]
  store atomic i64 %status, ptr @start_status release, align 8
  ret void
}

; Run a plan that takes `bytes` of memory. Linux would grant more than it has, and kill the process later.
define i64 @fusile_run(ptr %plan, ptr %buffers, ptr %symbols, ptr %detail, i64 %bytes) nounwind {
entry:
  %call = alloca %Call
  %mode = alloca i64
  %started = call i64 @fusile_start()
  %is_ready = icmp eq i64 %started, 0
  br i1 %is_ready, label %weigh, label %done

weigh:
  %most = load i64, ptr @most_bytes
  %fits = icmp sle i64 %bytes, %most
  br i1 %fits, label %read_mode, label %done

read_mode:
  ; Kernels compute on lanes that they then drop, which must not trap in a host that has asked for that.
  store i64 0, ptr %mode
  call void @save_float_mode(ptr %mode)
  %callers = load i64, ptr %mode
  %ours = call i64 @without_traps(i64 %callers)
  call void @change_float_mode(i64 %callers, i64 %ours)
  store %Call zeroinitializer, ptr %call
  %outcome = call i64 %plan(ptr %call, ptr %buffers, ptr %symbols)
  call void @change_float_mode(i64 %ours, i64 %callers)
  %has_failed = icmp sgt i64 %outcome, 0
  %is_wanted = icmp ne ptr %detail, null
  %reports = and i1 %has_failed, %is_wanted
  br i1 %reports, label %report, label %done

report:
  %value = load i64, ptr %call
  store i64 %value, ptr %detail
  br label %done

done:
  %status = phi i64 [ %started, %entry ], [ -1, %weigh ], [ %outcome, %read_mode ], [ %outcome, %report ]
  ret i64 %status
}

define internal void @change_float_mode(i64 %old, i64 %new) nounwind {
entry:
  %mode = alloca i64
  %is_same = icmp eq i64 %old, %new
  br i1 %is_same, label %done, label %change

change:
  store i64 %new, ptr %mode
  call void @load_float_mode(ptr %mode)
  br label %done

done:
  ret void
}

; Nothing interrupts a call.
define internal i1 @may_poll(ptr %call) nounwind {
  ret i1 false
}

define i64 @fusile_poll(ptr %call) nounwind {
  %cycles_field = getelementptr %Call, ptr %call, i64 0, i32 2
  store i64 0, ptr %cycles_field
  ret i64 0
}

; A thread that takes none of the host's signals, except those that a fault of its own raises.
define internal i32 @create_thread(ptr %handle, ptr %function, ptr %argument) nounwind cold {
  %blocked = alloca [16 x i64]
  %callers = alloca [16 x i64]
  call i32 @sigfillset(ptr %blocked)
  call i32 @sigdelset(ptr %blocked, i32 4)   ; SIGILL
  call i32 @sigdelset(ptr %blocked, i32 7)   ; SIGBUS
  call i32 @sigdelset(ptr %blocked, i32 8)   ; SIGFPE
  call i32 @sigdelset(ptr %blocked, i32 11)  ; SIGSEGV
  call i32 @pthread_sigmask(i32 2, ptr %blocked, ptr %callers)  ; SIG_SETMASK
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr %function, ptr %argument)
  call i32 @pthread_sigmask(i32 2, ptr %callers, ptr null)
  ret i32 %error
}

; End the workers, which the next launch starts again. If a call is using them, it may be one that a signal interrupted
; on this very thread, so they are left.
define internal void @dismiss_workers() nounwind cold {
entry:
  %was_taken = atomicrmw xchg ptr @pool_taken, i64 1 acquire
  %ours = icmp eq i64 %was_taken, 0
  br i1 %ours, label %dismiss, label %done

dismiss:
  store atomic i64 1, ptr @dismissed monotonic, align 8
  %started = load i64, ptr @threads_started
  br label %next

next:
  %last = phi i64 [ 0, %dismiss ], [ %number, %join ]
  %number = add i64 %last, 1
  %more = icmp ult i64 %number, %started
  br i1 %more, label %join, label %joined

join:
  %handle_field = getelementptr %Thread, ptr @thread_table, i64 %number, i32 2
  %mutex = getelementptr %Thread, ptr @thread_table, i64 %number, i32 3
  %condition = getelementptr %Thread, ptr @thread_table, i64 %number, i32 4
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_cond_signal(ptr %condition)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  %handle = load i64, ptr %handle_field
  call i32 @pthread_join(i64 %handle, ptr null)
  br label %next

joined:
  store i64 1, ptr @threads_started
  store atomic i64 0, ptr @dismissed monotonic, align 8
  store atomic i64 0, ptr @pool_taken release, align 8
  br label %done

done:
  ret void
}

; In a forked child, which has none of the threads that were in a call.
define internal void @forget_workers() nounwind cold {
  %count = load i64, ptr @thread_limit
  call void @reset_threads(ptr @thread_table, i64 %count)
  ret void
}

; On exit or `dlclose`. A call that still comes runs on its own thread, and keeps no memory.
define internal void @stop() nounwind cold {
  store atomic i64 1, ptr @thread_limit monotonic, align 8
  store atomic i64 0, ptr @fusile_retain_limit monotonic, align 8
  call void @dismiss_workers()
  call void @fusile_evict(i64 0)
  call void @__cxa_finalize(ptr @once)  ; Removes the handlers of fork.
  ret void
}
