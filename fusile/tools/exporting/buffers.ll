; What the entry points of every export share: the check of the buffers, and strided copies.

declare ptr @memcpy(ptr, ptr, i64)

; A buffer of the caller's: its start, its bytes, whether it is written, and its name.
%export.Buffer = type { ptr, i64, i64, ptr }

; The first buffer that is null but not empty, or null.
define ptr @export.find_null(ptr %buffers, i64 %count) nounwind {
entry:
  br label %test
test:
  %n = phi i64 [ 0, %entry ], [ %next, %look ]
  %more = icmp slt i64 %n, %count
  br i1 %more, label %look, label %none
look:
  %place = getelementptr %export.Buffer, ptr %buffers, i64 %n
  %buffer = load %export.Buffer, ptr %place
  %start = extractvalue %export.Buffer %buffer, 0
  %bytes = extractvalue %export.Buffer %buffer, 1
  %is_null = icmp eq ptr %start, null
  %is_used = icmp ne i64 %bytes, 0
  %is_wrong = and i1 %is_null, %is_used
  %next = add i64 %n, 1
  br i1 %is_wrong, label %found, label %test
found:
  %name = extractvalue %export.Buffer %buffer, 3
  ret ptr %name
none:
  ret ptr null
}

; The names of a written buffer and of another that it overlaps, or nulls.
define { ptr, ptr } @export.find_overlap(ptr %buffers, i64 %count) nounwind {
entry:
  br label %outer
outer:
  %i = phi i64 [ 0, %entry ], [ %next_i, %take ], [ %next_i, %inner ]
  %more_i = icmp slt i64 %i, %count
  br i1 %more_i, label %take, label %none
take:
  %place_i = getelementptr %export.Buffer, ptr %buffers, i64 %i
  %a = load %export.Buffer, ptr %place_i
  %a_start = extractvalue %export.Buffer %a, 0
  %a_bytes = extractvalue %export.Buffer %a, 1
  %a_written = extractvalue %export.Buffer %a, 2
  %a_end = getelementptr i8, ptr %a_start, i64 %a_bytes
  %next_i = add i64 %i, 1
  %written_bytes = mul i64 %a_bytes, %a_written
  %matters = icmp ne i64 %written_bytes, 0
  br i1 %matters, label %inner, label %outer
inner:
  %j = phi i64 [ 0, %take ], [ %next_j, %compare ]
  %more_j = icmp slt i64 %j, %count
  br i1 %more_j, label %compare, label %outer
compare:
  %place_j = getelementptr %export.Buffer, ptr %buffers, i64 %j
  %b = load %export.Buffer, ptr %place_j
  %b_start = extractvalue %export.Buffer %b, 0
  %b_bytes = extractvalue %export.Buffer %b, 1
  %b_end = getelementptr i8, ptr %b_start, i64 %b_bytes
  %starts_before = icmp ult ptr %b_start, %a_end
  %ends_after = icmp ugt ptr %b_end, %a_start
  %is_other = icmp ne i64 %i, %j
  %is_used = icmp ne i64 %b_bytes, 0
  %meets = and i1 %starts_before, %ends_after
  %counts = and i1 %is_other, %is_used
  %overlaps = and i1 %meets, %counts
  %next_j = add i64 %j, 1
  br i1 %overlaps, label %found, label %inner
found:
  %a_name = extractvalue %export.Buffer %a, 3
  %b_name = extractvalue %export.Buffer %b, 3
  %first = insertvalue { ptr, ptr } poison, ptr %a_name, 0
  %both = insertvalue { ptr, ptr } %first, ptr %b_name, 1
  ret { ptr, ptr } %both
none:
  ret { ptr, ptr } zeroinitializer
}

; Copy runs of `bytes`. Each of the `rank` axes is a length, a stride in `to` and a stride in `from`.
define void @export.copy(ptr %to, ptr %from, ptr %axes, i64 %rank, i64 %bytes) nounwind {
entry:
  %is_run = icmp eq i64 %rank, 0
  br i1 %is_run, label %whole, label %axis
whole:
  call ptr @memcpy(ptr %to, ptr %from, i64 %bytes)
  ret void
axis:
  %this = load { i64, i64, i64 }, ptr %axes
  %length = extractvalue { i64, i64, i64 } %this, 0
  %to_step = extractvalue { i64, i64, i64 } %this, 1
  %from_step = extractvalue { i64, i64, i64 } %this, 2
  %inner_axes = getelementptr { i64, i64, i64 }, ptr %axes, i64 1
  %inner_rank = sub i64 %rank, 1
  %is_last = icmp eq i64 %inner_rank, 0
  %width = select i1 %is_last, i64 %bytes, i64 0
  br label %test
test:
  %n = phi i64 [ 0, %axis ], [ %next, %step ]
  %target = phi ptr [ %to, %axis ], [ %next_target, %step ]
  %source = phi ptr [ %from, %axis ], [ %next_source, %step ]
  %more = icmp slt i64 %n, %length
  br i1 %more, label %choose, label %done
choose:
  switch i64 %width, label %deeper [ i64 4, label %four i64 8, label %eight ]
four:
  %word = load i32, ptr %source, align 1
  store i32 %word, ptr %target, align 1
  br label %step
eight:
  %double_word = load i64, ptr %source, align 1
  store i64 %double_word, ptr %target, align 1
  br label %step
deeper:
  call void @export.copy(ptr %target, ptr %source, ptr %inner_axes, i64 %inner_rank, i64 %bytes)
  br label %step
step:
  %next = add i64 %n, 1
  %next_target = getelementptr i8, ptr %target, i64 %to_step
  %next_source = getelementptr i8, ptr %source, i64 %from_step
  br label %test
done:
  ret void
}
