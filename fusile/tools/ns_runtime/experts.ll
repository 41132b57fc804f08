; Which experts are alive. The compiled methods judge their own arguments, and change nothing for invalid ones.

define i64 @ns_expert_count(ptr %model) nounwind {
entry:
  %is_given = call i1 @given(ptr %model, ptr %model)
  br i1 %is_given, label %count, label %refuse

count:
  %alive = call ptr @alive(ptr %model)
  call void @lock(ptr %model, i1 false)
  %living = call i64 @count_flags(ptr %alive, i8 1)
  call void @unlock(ptr %model)
  ret i64 %living

refuse:
  ret i64 0
}

define i64 @ns_expert_birth(ptr %model, i32 %n) nounwind {
  %living = call i64 @change_experts(ptr @birth, ptr %model, i32 %n, i32 0)
  ret i64 %living
}

define i64 @ns_expert_merge(ptr %model, i32 %a, i32 %b) nounwind {
  %living = call i64 @change_experts(ptr @merge, ptr %model, i32 %a, i32 %b)
  ret i64 %living
}

define i64 @ns_expert_kill(ptr %model, i32 %k) nounwind {
  %living = call i64 @change_experts(ptr @kill, ptr %model, i32 %k, i32 0)
  ret i64 %living
}

; It gives the live count afterwards.
define internal i64 @change_experts(ptr %method, ptr %model, i32 %first, i32 %second) nounwind {
entry:
  %scalars = alloca [3 x i64]  ; the two arguments, and a seed
  %result = alloca i64
  %is_given = call i1 @given(ptr %model, ptr %model)
  br i1 %is_given, label %find, label %refuse

find:
  %gather = load ptr, ptr %method
  %is_defined = icmp ne ptr %gather, null
  %exists = call i1 @require(i1 %is_defined, ptr @no_experts)
  br i1 %exists, label %change, label %refuse

change:
  call void @lock(ptr %model, i1 true)
  %alive = call ptr @alive(ptr %model)
  %before = call i64 @count_flags(ptr %alive, i8 1)
  %births_field = getelementptr %Model, ptr %model, i64 0, i32 2
  %births = load i64, ptr %births_field
  %wide_first = sext i32 %first to i64
  %wide_second = sext i32 %second to i64
  %one = insertvalue [3 x i64] poison, i64 %wide_first, 0
  %two = insertvalue [3 x i64] %one, i64 %wide_second, 1
  %three = insertvalue [3 x i64] %two, i64 %births, 2
  store [3 x i64] %three, ptr %scalars
  %bytes = call i64 @run(ptr %method, ptr %model, ptr null, ptr null, ptr %scalars, i64 0, ptr %result)
  %after = call i64 @count_flags(ptr %alive, i8 1)
  %has_grown = icmp ugt i64 %after, %before
  %born = zext i1 %has_grown to i64
  %more_births = add i64 %births, %born
  store i64 %more_births, ptr %births_field
  call void @unlock(ptr %model)

  %has_changed = icmp ne i64 %after, %before
  %is_reported = icmp slt i64 %bytes, 0
  %is_settled = or i1 %has_changed, %is_reported
  call i1 @require(i1 %is_settled, ptr @bad_experts)
  ret i64 %after

refuse:
  ret i64 0
}

; A byte for each expert, which is 1 if it is alive.
define internal ptr @alive(ptr %model) nounwind {
  %place = load i64, ptr @alive_place
  %flags = getelementptr i8, ptr %model, i64 %place
  ret ptr %flags
}

; How many of the experts' bytes have this value.
define internal i64 @count_flags(ptr %flags, i8 %value) nounwind {
entry:
  %capacity = load i64, ptr @capacity
  br label %test

test:
  %number = phi i64 [ 0, %entry ], [ %next, %look ]
  %count = phi i64 [ 0, %entry ], [ %more_count, %look ]
  %more = icmp ult i64 %number, %capacity
  br i1 %more, label %look, label %done

look:
  %field = getelementptr i8, ptr %flags, i64 %number
  %flag = load i8, ptr %field
  %is_equal = icmp eq i8 %flag, %value
  %found = zext i1 %is_equal to i64
  %more_count = add i64 %count, %found
  %next = add i64 %number, 1
  br label %test

done:
  ret i64 %count
}
