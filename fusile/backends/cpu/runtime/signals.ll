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

; Python runs its handlers in the main thread, whichever one a signal interrupts. So a worker need not block any.
define internal i32 @create_thread(ptr %handle, ptr %function, ptr %argument) nounwind {
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr %function, ptr %argument)
  ret i32 %error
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
