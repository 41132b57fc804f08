; Letting Python's signal handlers run between two turns of a loop, or two programs of a kernel, so that Ctrl-C ends it.

declare i32 @PyErr_CheckSignals()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i64 @PyThread_get_thread_ident()

@fusile_main_thread = global i64 0  ; Handlers run in no other.

define internal i1 @may_poll(ptr %call) nounwind {
  %state_field = getelementptr %Call, ptr %call, i64 0, i32 4
  %state = load ptr, ptr %state_field
  %is_released = icmp ne ptr %state, null
  %thread = call i64 @PyThread_get_thread_ident()
  %main_thread = load i64, ptr @fusile_main_thread
  %is_main = icmp eq i64 %thread, %main_thread
  %may = and i1 %is_released, %is_main
  ret i1 %may
}

; How many of a launch's programs to run between two polls: about 262,144 cycles' worth. That is far less than a person
; notices, because the estimate takes a symbolic size inside a program to be as it was when it was compiled.
define internal i64 @piece_of(i64 %programs, i64 %work) nounwind {
  %pieces = lshr i64 %work, 18
  %some = call i64 @llvm.smax.i64(i64 %pieces, i64 1)
  %each = udiv i64 %programs, %some
  %piece = call i64 @llvm.smax.i64(i64 %each, i64 1)
  ret i64 %piece
}

; Run a kernel over [begin, end), a piece at a time, for as long as `status` stays 0. Only a thread with a `call` polls.
define internal void @run_pieces(ptr %call, ptr %status, i64 %piece, ptr %kernel, ptr %arguments, i64 %begin, i64 %end,
                                 ptr %scratch) nounwind {
entry:
  br label %ask

ask:
  %start = phi i64 [ %begin, %entry ], [ %stop, %run ]
  %goes_on = call i1 @goes_on(ptr %call, ptr %status)
  br i1 %goes_on, label %run, label %done

run:
  %left = sub i64 %end, %start
  %count = call i64 @llvm.smin.i64(i64 %left, i64 %piece)
  %stop = add i64 %start, %count
  call void %kernel(ptr %arguments, i64 %start, i64 %stop, ptr %scratch)
  %more = icmp ult i64 %stop, %end
  br i1 %more, label %ask, label %done

done:
  ret void
}

; Whether a launch's `status` is still 0, after a poll if there is a `call`.
define internal i1 @goes_on(ptr %call, ptr %status) nounwind {
entry:
  %before = load atomic i64, ptr %status monotonic, align 8
  %is_sound = icmp eq i64 %before, 0
  %has_call = icmp ne ptr %call, null
  %polls = and i1 %is_sound, %has_call
  br i1 %polls, label %poll, label %answer

poll:
  %outcome = call i64 @fusile_poll(ptr %call)
  %is_quiet = icmp eq i64 %outcome, 0
  br i1 %is_quiet, label %answer, label %stop

answer:
  ret i1 %is_sound

stop:
  store atomic i64 %outcome, ptr %status monotonic, align 8
  ret i1 false
}

; Returns 0, or -2 if a handler raised. Taking the GIL may mean a wait for another thread, so that is done every 50 ms.
define i64 @fusile_poll(ptr %call) nounwind {
entry:
  %cycles_field = getelementptr %Call, ptr %call, i64 0, i32 2
  store i64 0, ptr %cycles_field
  %may_look = call i1 @may_poll(ptr %call)
  br i1 %may_look, label %read_clock, label %go_on

read_clock:
  %last_field = getelementptr %Call, ptr %call, i64 0, i32 3
  %last = load i64, ptr %last_field
  %time = call i64 @now()
  %is_first = icmp eq i64 %last, 0
  br i1 %is_first, label %note_time, label %compare

compare:
  %elapsed = sub i64 %time, %last
  %is_due = icmp uge i64 %elapsed, 50000000  ; Unsigned, in case the clock was set back.
  br i1 %is_due, label %look, label %go_on

look:
  %state_field = getelementptr %Call, ptr %call, i64 0, i32 4
  %state = load ptr, ptr %state_field
  call void @PyEval_RestoreThread(ptr %state)
  %outcome = call i32 @PyErr_CheckSignals()
  call ptr @PyEval_SaveThread()
  %raised = icmp ne i32 %outcome, 0
  br i1 %raised, label %stop, label %note_time

note_time:
  %later = call i64 @now()
  store i64 %later, ptr %last_field
  br label %go_on

go_on:
  ret i64 0

stop:
  ret i64 -2
}
