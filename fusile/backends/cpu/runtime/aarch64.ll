; The instructions that the thread pool needs and that LLVM has no portable name for.

declare void @llvm.aarch64.isb(i32)
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)

; `yield` does nothing on most cores, whereas a barrier takes about as long as x86's `pause`.
define internal void @relax() nounwind {
  call void @llvm.aarch64.isb(i32 15)
  ret void
}

; The rounding and flush-to-zero mode, to and from eight bytes of memory.
define internal void @save_float_mode(ptr %mode) nounwind {
  %bits = call i64 @llvm.aarch64.get.fpcr()
  store i64 %bits, ptr %mode
  ret void
}

define internal void @load_float_mode(ptr %mode) nounwind {
  %bits = load i64, ptr %mode
  call void @llvm.aarch64.set.fpcr(i64 %bits)
  ret void
}
