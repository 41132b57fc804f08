; Whether this CPU can run the kernels. `processors.py` appends @needs, which a mask of 0 ends, and @needed_state.

%Need = type { i32, i32, i32, i32 }  ; cpuid's leaf, its subleaf, which of its four answers, the bits that must be set

define internal i1 @cpu_is_supported() nounwind cold {
entry:
  br label %next

next:
  %number = phi i64 [ 0, %entry ], [ %following, %ask ]
  %place = getelementptr %Need, ptr @needs, i64 %number
  %need = load %Need, ptr %place
  %mask = extractvalue %Need %need, 3
  %is_end = icmp eq i32 %mask, 0
  br i1 %is_end, label %check_system, label %ask

ask:
  %leaf = extractvalue %Need %need, 0
  %subleaf = extractvalue %Need %need, 1
  %register = extractvalue %Need %need, 2
  %bits = call i32 @cpuid(i32 %leaf, i32 %subleaf, i32 %register)
  %present = and i32 %bits, %mask
  %has_all = icmp eq i32 %present, %mask
  ; A leaf that the CPU lacks answers as another does.
  %first_leaf = and i32 %leaf, u0x80000000
  %last_leaf = call i32 @cpuid(i32 %first_leaf, i32 0, i32 0)
  %has_leaf = icmp ule i32 %leaf, %last_leaf
  %is_met = and i1 %has_leaf, %has_all
  %following = add i64 %number, 1
  br i1 %is_met, label %next, label %no

check_system:
  %needed = load i32, ptr @needed_state
  %is_plain = icmp eq i32 %needed, 0
  br i1 %is_plain, label %yes, label %check_xgetbv

check_xgetbv:
  %features = call i32 @cpuid(i32 1, i32 0, i32 2)
  %osxsave = and i32 %features, u0x8000000
  %may_ask = icmp ne i32 %osxsave, 0
  br i1 %may_ask, label %check_state, label %no

check_state:
  %state = call i32 asm sideeffect "xgetbv", "={eax},{ecx},~{edx}"(i32 0)
  %saved = and i32 %state, %needed
  %saves_all = icmp eq i32 %saved, %needed
  ret i1 %saves_all

yes:
  ret i1 true

no:
  ret i1 false
}

define internal i32 @cpuid(i32 %leaf, i32 %subleaf, i32 %register) nounwind cold {
  %memory = alloca [4 x i32]
  %answers = call { i32, i32, i32, i32 } asm "cpuid", "={eax},={ebx},={ecx},={edx},0,2"(i32 %leaf, i32 %subleaf)
  store { i32, i32, i32, i32 } %answers, ptr %memory
  %place = getelementptr i32, ptr %memory, i32 %register
  %answer = load i32, ptr %place
  ret i32 %answer
}

; A mode from @save_float_mode, with every exception masked.
define internal i64 @without_traps(i64 %mode) nounwind {
  %masked = or i64 %mode, u0x1f80
  ret i64 %masked
}
