; The NSM1 and NSM2 formats. Both kinds of CPU are little-endian, as they are. Nothing in a file is aligned.

%Head = type <{ i32, i64 }>  ; the magic number, the weight count; the weights follow
%Tail = type <{ i32, i64 }>  ; NSM2 only: the number of MoE layers, the capacity; a byte for each expert follows

define i32 @ns_save_checkpoint(ptr %model, ptr %path) nounwind {
entry:
  %is_given = call i1 @given(ptr %model, ptr %path)
  br i1 %is_given, label %allocate, label %refuse

allocate:
  %capacity = load i64, ptr @capacity
  %has_experts = icmp ne i64 %capacity, 0
  %bytes = call i64 @file_bytes(i1 %has_experts)
  %image = call ptr @malloc(i64 %bytes)
  %has_memory = icmp ne ptr %image, null
  %allocated = call i1 @require(i1 %has_memory, ptr @out_of_memory)
  br i1 %allocated, label %head, label %refuse

head:
  ; The model is copied first, so that training does not wait for the disk.
  %magic = select i1 %has_experts, i32 u0x4E534D32, i32 u0x4E534D31
  store i32 %magic, ptr %image, align 1
  %count = call i64 @ns_weight_count_static()
  %count_field = getelementptr %Head, ptr %image, i64 0, i32 1
  store i64 %count, ptr %count_field, align 1
  %weights = getelementptr %Head, ptr %image, i64 1
  call void @lock(ptr %model, i1 false)
  call void @copy_weights(ptr %model, ptr %weights, i1 false)
  br i1 %has_experts, label %experts, label %write

experts:
  %tail = getelementptr float, ptr %weights, i64 %count
  store i32 1, ptr %tail, align 1
  %capacity_field = getelementptr %Tail, ptr %tail, i64 0, i32 1
  store i64 %capacity, ptr %capacity_field, align 1
  %flags = getelementptr %Tail, ptr %tail, i64 1
  %alive = call ptr @alive(ptr %model)
  call ptr @memcpy(ptr %flags, ptr %alive, i64 %capacity)
  br label %write

write:
  call void @unlock(ptr %model)
  %fault = call ptr @write_file(ptr %path, ptr %image, i64 %bytes)
  call void @free(ptr %image)
  %status = call i32 @report(ptr %fault)
  ret i32 %status

refuse:
  ret i32 -1
}

define i32 @ns_load_checkpoint(ptr %model, ptr %path) nounwind {
entry:
  %is_given = call i1 @given(ptr %model, ptr %path)
  br i1 %is_given, label %allocate, label %refuse

allocate:
  %longest = call i64 @file_bytes(i1 true)
  %room = add i64 %longest, 1  ; One more byte shows that a file is too long.
  %image = call ptr @malloc(i64 %room)
  %has_memory = icmp ne ptr %image, null
  %allocated = call i1 @require(i1 %has_memory, ptr @out_of_memory)
  br i1 %allocated, label %read, label %refuse

read:
  %bytes = call i64 @read_file(ptr %path, ptr %image, i64 %room)
  %is_read = icmp sge i64 %bytes, 0
  br i1 %is_read, label %examine, label %done

examine:
  %flaw = call ptr @fault_of_file(ptr %image, i64 %bytes)
  %is_sound = icmp eq ptr %flaw, null
  br i1 %is_sound, label %adopt, label %done

adopt:
  %weights = getelementptr %Head, ptr %image, i64 1
  %capacity = load i64, ptr @capacity
  %alive = call ptr @alive(ptr %model)
  call void @lock(ptr %model, i1 true)
  call void @start_afresh(ptr %model, ptr %weights)
  %has_tail = icmp eq i64 %bytes, %longest
  br i1 %has_tail, label %as_saved, label %all_alive

as_saved:
  %before_flags = sub i64 %bytes, %capacity
  %flags = getelementptr i8, ptr %image, i64 %before_flags
  call ptr @memcpy(ptr %alive, ptr %flags, i64 %capacity)
  br label %adopted

all_alive:
  call ptr @memset(ptr %alive, i32 1, i64 %capacity)
  br label %adopted

adopted:
  call void @unlock(ptr %model)
  br label %done

done:
  %fault = phi ptr [ @cannot_read, %read ], [ %flaw, %examine ], [ null, %adopted ]
  call void @free(ptr %image)
  %status = call i32 @report(ptr %fault)
  ret i32 %status

refuse:
  ret i32 -1
}

; The length of this network's checkpoint, as NSM2 or as NSM1.
define internal i64 @file_bytes(i1 %has_tail) nounwind {
  %count = call i64 @ns_weight_count_static()
  %capacity = load i64, ptr @capacity
  %weights = mul i64 %count, 4
  %short = add i64 %weights, 12
  %tail = add i64 %capacity, 12
  %long = add i64 %short, %tail
  %bytes = select i1 %has_tail, i64 %long, i64 %short
  ret i64 %bytes
}

; Why a file's contents are not a checkpoint of this network, or null.
define internal ptr @fault_of_file(ptr %image, i64 %bytes) nounwind {
entry:
  %has_head = icmp uge i64 %bytes, 12
  br i1 %has_head, label %identify, label %done

identify:
  %magic = load i32, ptr %image, align 1
  %is_first = icmp eq i32 %magic, u0x4E534D31
  %is_second = icmp eq i32 %magic, u0x4E534D32
  %is_known = or i1 %is_first, %is_second
  br i1 %is_known, label %count_weights, label %done

count_weights:
  %count_field = getelementptr %Head, ptr %image, i64 0, i32 1
  %count = load i64, ptr %count_field, align 1
  %expected = call i64 @ns_weight_count_static()
  %is_counted = icmp eq i64 %count, %expected
  br i1 %is_counted, label %measure, label %done

measure:
  %length = call i64 @file_bytes(i1 %is_second)
  %is_whole = icmp eq i64 %bytes, %length
  %length_fault = select i1 %is_whole, ptr null, ptr @wrong_length
  %has_tail = and i1 %is_whole, %is_second
  br i1 %has_tail, label %experts, label %done

experts:
  %before_tail = call i64 @file_bytes(i1 false)
  %tail = getelementptr i8, ptr %image, i64 %before_tail
  %tail_fault = call ptr @fault_of_tail(ptr %tail)
  br label %done

done:
  %fault = phi ptr [ @wrong_length, %entry ], [ @foreign_file, %identify ], [ @other_network, %count_weights ],
                   [ %length_fault, %measure ], [ %tail_fault, %experts ]
  ret ptr %fault
}

define internal ptr @fault_of_tail(ptr %tail) nounwind {
  %layers = load i32, ptr %tail, align 1
  %capacity_field = getelementptr %Tail, ptr %tail, i64 0, i32 1
  %saved_capacity = load i64, ptr %capacity_field, align 1
  %capacity = load i64, ptr @capacity
  %flags = getelementptr %Tail, ptr %tail, i64 1
  %living = call i64 @count_flags(ptr %flags, i8 1)
  %dead = call i64 @count_flags(ptr %flags, i8 0)
  %known = add i64 %living, %dead

  %are_flags = icmp eq i64 %known, %capacity
  %has_life = icmp ne i64 %living, 0
  %is_usable = and i1 %are_flags, %has_life
  %flags_fault = select i1 %is_usable, ptr null, ptr @bad_flags

  %is_one_layer = icmp eq i32 %layers, 1
  %is_same_size = icmp eq i64 %saved_capacity, %capacity
  %is_ours = and i1 %is_one_layer, %is_same_size
  %fault = select i1 %is_ours, ptr %flags_fault, ptr @other_experts
  ret ptr %fault
}
