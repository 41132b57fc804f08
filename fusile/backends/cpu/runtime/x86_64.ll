; The instructions that the thread pool needs and that LLVM has no portable name for.

declare void @llvm.x86.sse2.pause()
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)

define internal void @relax() nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}

; The rounding and flush-to-zero mode, to and from eight bytes of memory.
define internal void @save_float_mode(ptr %mode) nounwind {
  call void @llvm.x86.sse.stmxcsr(ptr %mode)
  ret void
}

define internal void @load_float_mode(ptr %mode) nounwind {
  call void @llvm.x86.sse.ldmxcsr(ptr %mode)
  ret void
}
