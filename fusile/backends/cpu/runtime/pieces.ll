; Running a kernel a piece at a time, so that a poll between two pieces can end it.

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
