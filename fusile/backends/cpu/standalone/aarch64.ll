; Kernels use nothing beyond NEON, which every 64-bit Arm processor that runs Linux has.
define internal i1 @cpu_is_supported() nounwind cold {
  ret i1 true
}

; A mode from @save_float_mode, with no exception enabled.
define internal i64 @without_traps(i64 %mode) nounwind {
  %enabled = and i64 %mode, u0x9f00
  %masked = xor i64 %mode, %enabled
  ret i64 %masked
}
