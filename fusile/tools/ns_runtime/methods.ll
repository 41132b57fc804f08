; Running a compiled method, and the functions that run one on a batch.

define i64 @ns_model_output_numel(ptr %model, i64 %input_numel) nounwind {
entry:
  %is_given = call i1 @given(ptr %model, ptr %model)
  br i1 %is_given, label %count, label %refuse

count:
  %rows = call i64 @rows_of(ptr @infer, i64 %input_numel)
  %has_rows = icmp ne i64 %rows, 0
  br i1 %has_rows, label %measure, label %refuse

measure:
  %bytes = call i64 @run(ptr @infer, ptr %model, ptr null, ptr null, ptr null, i64 %rows, ptr null)
  %is_known = icmp sge i64 %bytes, 0
  %floats = lshr i64 %bytes, 2
  %answer = select i1 %is_known, i64 %floats, i64 0
  ret i64 %answer

refuse:
  ret i64 0
}

define i32 @ns_eval_infer(ptr %model, ptr %input, ptr %output, i64 %input_numel) nounwind {
  %status = call i32 @run_batch(ptr @infer, ptr %model, ptr %input, ptr %input, i64 %input_numel, ptr null,
                                ptr %output, i1 false)
  ret i32 %status
}

define i32 @ns_objective_loss(ptr %model, ptr %input, ptr %labels, i64 %input_numel, ptr %loss) nounwind {
  %status = call i32 @run_batch(ptr @loss, ptr %model, ptr %input, ptr %labels, i64 %input_numel, ptr null,
                                ptr %loss, i1 false)
  ret i32 %status
}

define i32 @ns_runtime_train_step(ptr %model, ptr %input, ptr %labels, i64 %input_numel, ptr %loss,
                                  float %lr) nounwind {
entry:
  %scalars = alloca float, align 8
  store float %lr, ptr %scalars
  ; Comparing the bits raises no floating-point exception. They are below infinity's, or those of -0.
  %bits = bitcast float %lr to i32
  %is_rate = icmp ult i32 %bits, u0x7F800000
  %is_zero = icmp eq i32 %bits, u0x80000000
  %is_usable = or i1 %is_rate, %is_zero
  %holds = call i1 @require(i1 %is_usable, ptr @bad_rate)
  br i1 %holds, label %step, label %refuse

step:
  %status = call i32 @run_batch(ptr @train_step, ptr %model, ptr %input, ptr %labels, i64 %input_numel, ptr %scalars,
                                ptr %loss, i1 true)
  ret i32 %status

refuse:
  ret i32 -1
}

define internal i32 @run_batch(ptr %method, ptr %model, ptr %input, ptr %labels, i64 %input_numel, ptr %scalars,
                               ptr %result, i1 %writes) nounwind {
entry:
  %has_ends = call i1 @given(ptr %model, ptr %result)
  %labels_wanted = load i1, ptr @takes_labels
  %second = select i1 %labels_wanted, ptr %labels, ptr %input
  %has_batch = call i1 @given(ptr %input, ptr %second)
  %is_given = and i1 %has_ends, %has_batch
  br i1 %is_given, label %find, label %refuse

find:
  %gather = load ptr, ptr %method
  %is_defined = icmp ne ptr %gather, null
  %exists = call i1 @require(i1 %is_defined, ptr @no_train)
  br i1 %exists, label %count, label %refuse

count:
  %rows = call i64 @rows_of(ptr %method, i64 %input_numel)
  %has_rows = icmp ne i64 %rows, 0
  br i1 %has_rows, label %run, label %refuse

run:
  call void @lock(ptr %model, i1 %writes)
  %bytes = call i64 @run(ptr %method, ptr %model, ptr %input, ptr %labels, ptr %scalars, i64 %rows, ptr %result)
  call void @unlock(ptr %model)
  %has_failed = icmp slt i64 %bytes, 0
  %status = sext i1 %has_failed to i32
  ret i32 %status

refuse:
  ret i32 -1
}

; How many rows so many floats are. If they are no batch, it reports that and gives 0.
define internal i64 @rows_of(ptr %method, i64 %input_numel) nounwind {
  %fields = load %Method, ptr %method
  %row = extractvalue %Method %fields, 10
  %most = extractvalue %Method %fields, 11
  %rows = udiv i64 %input_numel, %row
  %left_over = urem i64 %input_numel, %row
  %is_whole = icmp eq i64 %left_over, 0
  %after_first = sub i64 %rows, 1
  %is_in_range = icmp ult i64 %after_first, %most
  %is_batch = and i1 %is_whole, %is_in_range
  call i1 @require(i1 %is_batch, ptr @wrong_count)
  %answer = select i1 %is_batch, i64 %rows, i64 0
  ret i64 %answer
}

; Run a method, and store its result. It gives the result's length in bytes, or reports why it failed and gives -1.
; If `result` is null, it only measures.
define internal i64 @run(ptr %method, ptr %model, ptr %input, ptr %labels, ptr %scalars, i64 %rows,
                         ptr %result) nounwind {
entry:
  %fields = load %Method, ptr %method
  %gather = extractvalue %Method %fields, 0
  %parameter_count = extractvalue %Method %fields, 3
  %argument_count = extractvalue %Method %fields, 4
  %symbol_count = extractvalue %Method %fields, 5
  %scratch_bytes = extractvalue %Method %fields, 6
  %buffer_count = add i64 %argument_count, 1
  %sizes = alloca i64
  %detail_field = alloca i64
  %given = alloca ptr, i64 %parameter_count
  %buffers = alloca ptr, i64 %buffer_count
  %symbols = alloca i64, i64 %symbol_count
  %scratch = alloca i8, i64 %scratch_bytes, align 16
  store i64 %rows, ptr %sizes
  call void @locate(ptr %method, ptr %model, ptr %input, ptr %labels, ptr %scalars, ptr %given)
  %miss = call i64 %gather(ptr %sizes, ptr %given, ptr %buffers, ptr %symbols, ptr %scratch)
  %fits = icmp eq i64 %miss, 0
  br i1 %fits, label %measure, label %refuse

measure:
  %bytes_offset = extractvalue %Method %fields, 7
  %bytes_field = getelementptr i8, ptr %scratch, i64 %bytes_offset
  %bytes = load i64, ptr %bytes_field
  %is_wanted = icmp ne ptr %result, null
  br i1 %is_wanted, label %launch, label %measured

measured:
  ret i64 %bytes

launch:
  store i64 0, ptr %detail_field
  %fault = call ptr @launch(ptr %method, ptr %buffers, ptr %symbols, ptr %result, i64 %bytes, ptr %detail_field)
  %detail = load i64, ptr %detail_field
  %status = call i32 @report_detail(ptr %fault, i64 %detail)
  %is_done = icmp eq i32 %status, 0
  %answer = select i1 %is_done, i64 %bytes, i64 -1
  ret i64 %answer

refuse:
  %assumptions = extractvalue %Method %fields, 8
  %message = call ptr @numbered(ptr %assumptions, i64 %miss)
  call i32 @report(ptr %message)
  ret i64 -1
}

; Fill `given` with the address of each of the method's parameters.
define internal void @locate(ptr %method, ptr %model, ptr %input, ptr %labels, ptr %scalars, ptr %given) nounwind {
entry:
  %bases = alloca %Bases
  %first = insertvalue %Bases poison, ptr %model, 0
  %second = insertvalue %Bases %first, ptr %input, 1
  %third = insertvalue %Bases %second, ptr %labels, 2
  %all = insertvalue %Bases %third, ptr %scalars, 3
  store %Bases %all, ptr %bases
  %fields = load %Method, ptr %method
  %operands = extractvalue %Method %fields, 2
  %count = extractvalue %Method %fields, 3
  br label %test

test:
  %number = phi i64 [ 0, %entry ], [ %next, %locate ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %locate, label %done

locate:
  %row = getelementptr %Operand, ptr %operands, i64 %number
  %operand = load %Operand, ptr %row
  %which = extractvalue %Operand %operand, 0
  %distance = extractvalue %Operand %operand, 1
  %base_field = getelementptr ptr, ptr %bases, i64 %which
  %base = load ptr, ptr %base_field
  %address = getelementptr i8, ptr %base, i64 %distance
  %field = getelementptr ptr, ptr %given, i64 %number
  store ptr %address, ptr %field
  %next = add i64 %number, 1
  br label %test

done:
  ret void
}

; It gives why the program failed, or null. The result is made apart and then copied, so that a failure leaves the
; caller's memory as it was, and that memory may be the input's. A program's checks precede its writes to the model.
define internal ptr @launch(ptr %method, ptr %buffers, ptr %symbols, ptr %result, i64 %bytes, ptr %detail) nounwind {
entry:
  %draft = call ptr @fusile_acquire(i64 %bytes)
  %has_memory = icmp ne ptr %draft, null
  br i1 %has_memory, label %run, label %done

run:
  %fields = load %Method, ptr %method
  %program = extractvalue %Method %fields, 1
  %argument_count = extractvalue %Method %fields, 4
  %result_field = getelementptr ptr, ptr %buffers, i64 %argument_count
  store ptr %draft, ptr %result_field
  %status = call i64 %program(ptr %buffers, ptr %symbols, ptr %detail)
  %is_done = icmp eq i64 %status, 0
  br i1 %is_done, label %deliver, label %classify

deliver:
  call ptr @memcpy(ptr %result, ptr %draft, i64 %bytes)
  br label %done

classify:
  ; No model is made on an unsuitable CPU, so a negative status is a lack of memory.
  %is_check = icmp sgt i64 %status, 0
  br i1 %is_check, label %explain, label %done

explain:
  %checks = extractvalue %Method %fields, 9
  %message = call ptr @numbered(ptr %checks, i64 %status)
  br label %done

done:
  %fault = phi ptr [ @out_of_memory, %entry ], [ null, %deliver ], [ @out_of_memory, %classify ], [ %message, %explain ]
  call void @fusile_release(ptr %draft)
  ret ptr %fault
}

; One of `messages`, counting from 1.
define internal ptr @numbered(ptr %messages, i64 %number) nounwind {
  %position = sub i64 %number, 1
  %field = getelementptr ptr, ptr %messages, i64 %position
  %message = load ptr, ptr %field
  ret ptr %message
}
