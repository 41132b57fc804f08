; The entry from Python: one METH_FASTCALL function for all programs, which `launcher.py` gives a table for each.
; Only this and `signals.ll` know of Python.

%Object = type { i64, ptr }  ; reference count, type
%Array = type { %Object, ptr, i32, ptr, ptr, ptr, ptr, i32 }  ; data, rank, shape, strides, base, dtype, flags
%Scalar = type { %Object, i64 }  ; A NumPy scalar, or a Python float: its value follows the header.

%Table = type {
  ptr,  ; 0: the program's `main`
  i64,  ; 1: how many arguments it has
  i64,  ; 2: how many new results
  i64,  ; 3: how many symbols
  ptr,  ; 4: its sizes, as `bytes`; or, if it has symbols, a function from them to that or to None
  i64,  ; 5: whether to keep the GIL
  ptr,  ; 6: a %Log, or null
  ptr,  ; 7: a function of a status and a detail, which raises
  ptr,  ; 8: a function of a number and a dtype, which returns the converted number as eight `bytes`, or None
  ptr,  ; 9: the capsule that holds @fusile_numpy_allocator
  ptr,  ; 10: a function of a count of bytes, which raises if the machine cannot spare them
  i64,  ; 11: where that count is among the sizes
  [0 x %Operand]  ; 12: the arguments, and then the results
}
%Operand = type {
  ptr,  ; 0: dtype
  i64,  ; 1: rank
  i64,  ; 2: where its shape is among the sizes. An argument's strides in bytes follow, or a result's count of bytes
  i64,  ; 3: the flags that the array must have
  ptr,  ; 4: the NumPy scalar type that may stand for it, or null
  i64,  ; 5: what to make of a Python number: 1 an integer, 4 a float32, 8 a float64, 0 ask Python
  i64,  ; 6: the least integer
  i64   ; 7: the greatest integer
}

@_Py_NoneStruct = external global %Object
@PyBool_Type = external global %Object
@PyFloat_Type = external global %Object
@PyLong_Type = external global %Object
@numpy_ndarray = external global %Object
@numpy_memmap = external global %Object

declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare ptr @PyBytes_AsString(ptr)
declare void @PyErr_Clear()
declare ptr @PyErr_Occurred()
declare i64 @PyLong_AsLongLongAndOverflow(ptr, ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyTuple_New(i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare zeroext i8 @PyArray_EquivTypes(ptr, ptr)
declare ptr @PyArray_NewFromDescr(ptr, ptr, i32, ptr, ptr, ptr, i32, ptr)
declare ptr @PyDataMem_SetHandler(ptr)
declare float @llvm.fabs.f32(float)

@one_integer = internal constant [2 x i8] c"L\00"
@two_integers = internal constant [3 x i8] c"LL\00"
@two_objects = internal constant [3 x i8] c"OO\00"
@launch_name = internal constant [7 x i8] c"launch\00"
@fusile_method = constant { ptr, ptr, i32, ptr } { ptr @launch_name, ptr @call_program, i32 u0x80, ptr null }

; `self` is a tuple that starts with the table. Returns the results, None if the operands do not fit, or null.
define internal ptr @call_program(ptr %self, ptr %operands, i64 %count) nounwind {
entry:
  %table_object = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %table = call ptr @PyBytes_AsString(ptr %table_object)
  %arguments_field = getelementptr %Table, ptr %table, i64 0, i32 1
  %arguments = load i64, ptr %arguments_field
  %symbols_field = getelementptr %Table, ptr %table, i64 0, i32 3
  %symbols = load i64, ptr %symbols_field
  %sizes_field = getelementptr %Table, ptr %table, i64 0, i32 4
  %sizes_source = load ptr, ptr %sizes_field
  %expected = add i64 %arguments, %symbols
  %complete = icmp eq i64 %count, %expected
  br i1 %complete, label %find_sizes, label %decline

find_sizes:
  %is_static = icmp eq i64 %symbols, 0
  br i1 %is_static, label %static, label %symbolic

static:
  %static_result = tail call ptr @call_with_sizes(ptr %table, ptr %operands, ptr %sizes_source)
  ret ptr %static_result

symbolic:
  %values = getelementptr ptr, ptr %operands, i64 %arguments
  %sizes = call ptr @PyObject_Vectorcall(ptr %sizes_source, ptr %values, i64 %symbols, ptr null)
  %raised = icmp eq ptr %sizes, null
  %unfit = icmp eq ptr %sizes, @_Py_NoneStruct
  %no_sizes = or i1 %raised, %unfit
  br i1 %no_sizes, label %pass_on, label %sized

sized:
  %result = call ptr @call_with_sizes(ptr %table, ptr %operands, ptr %sizes)
  call void @Py_DecRef(ptr %sizes)
  ret ptr %result

pass_on:
  ret ptr %sizes

decline:
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  ret ptr @_Py_NoneStruct
}

define internal ptr @call_with_sizes(ptr %table, ptr %operands, ptr %sizes_object) nounwind {
entry:
  %call = alloca %Call
  %sizes = call ptr @PyBytes_AsString(ptr %sizes_object)  ; They start with the symbols.
  %argument_count_field = getelementptr %Table, ptr %table, i64 0, i32 1
  %argument_count = load i64, ptr %argument_count_field
  %result_count_field = getelementptr %Table, ptr %table, i64 0, i32 2
  %result_count = load i64, ptr %result_count_field
  %buffer_count = add i64 %argument_count, %result_count
  %buffers = alloca ptr, i64 %buffer_count
  %cells = alloca i64, i64 %argument_count
  br label %next_argument

next_argument:
  %a = phi i64 [ 0, %entry ], [ %next_a, %accept ]
  %more_arguments = icmp ult i64 %a, %argument_count
  br i1 %more_arguments, label %accept, label %weigh

accept:
  %argument = getelementptr %Table, ptr %table, i64 0, i32 12, i64 %a
  %operand_place = getelementptr ptr, ptr %operands, i64 %a
  %operand = load ptr, ptr %operand_place
  %cell = getelementptr i64, ptr %cells, i64 %a
  %data = call ptr @data_of(ptr %table, ptr %argument, ptr %sizes, ptr %operand, ptr %cell)
  %argument_buffer = getelementptr ptr, ptr %buffers, i64 %a
  store ptr %data, ptr %argument_buffer
  %next_a = add i64 %a, 1
  %unfit = icmp eq ptr %data, null
  br i1 %unfit, label %decline, label %next_argument

weigh:
  ; Asking the system takes a while, so a call that the pool could serve from what it keeps does not ask.
  %footprint_field = getelementptr %Table, ptr %table, i64 0, i32 11
  %footprint_position = load i64, ptr %footprint_field
  %footprint_place = getelementptr i64, ptr %sizes, i64 %footprint_position
  %footprint = load i64, ptr %footprint_place
  %modest = load i64, ptr @fusile_retain_limit
  %is_modest = icmp sle i64 %footprint, %modest
  br i1 %is_modest, label %accepted, label %ask_for_room

ask_for_room:
  %require_field = getelementptr %Table, ptr %table, i64 0, i32 10
  %require = load ptr, ptr %require_field
  %answer = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %require, ptr @one_integer, i64 %footprint)
  call void @Py_DecRef(ptr %answer)
  %refused = icmp eq ptr %answer, null
  br i1 %refused, label %pass_on, label %accepted

accepted:
  %results = call ptr @PyTuple_New(i64 %result_count)
  %no_tuple = icmp eq ptr %results, null
  br i1 %no_tuple, label %no_memory, label %next_result

next_result:
  %r = phi i64 [ 0, %accepted ], [ %next_r, %keep ]
  %more_results = icmp ult i64 %r, %result_count
  br i1 %more_results, label %allocate, label %allocated

allocate:
  %number = add i64 %argument_count, %r
  %result = getelementptr %Table, ptr %table, i64 0, i32 12, i64 %number
  %array = call ptr @new_array(ptr %table, ptr %result, ptr %sizes)
  %no_array = icmp eq ptr %array, null
  br i1 %no_array, label %no_memory, label %keep

keep:
  call i32 @PyTuple_SetItem(ptr %results, i64 %r, ptr %array)
  %data_field = getelementptr %Array, ptr %array, i64 0, i32 1
  %result_data = load ptr, ptr %data_field
  %result_buffer = getelementptr ptr, ptr %buffers, i64 %number
  store ptr %result_data, ptr %result_buffer
  %next_r = add i64 %r, 1
  br label %next_result

allocated:
  %log_field = getelementptr %Table, ptr %table, i64 0, i32 6
  %log = load ptr, ptr %log_field
  %record = insertvalue %Call zeroinitializer, ptr %log, 1
  store %Call %record, ptr %call
  %tiny_field = getelementptr %Table, ptr %table, i64 0, i32 5
  %tiny = load i64, ptr %tiny_field
  %keeps_gil = icmp ne i64 %tiny, 0
  br i1 %keeps_gil, label %run, label %release_gil

release_gil:
  %saved = call ptr @PyEval_SaveThread()
  %state_field = getelementptr %Call, ptr %call, i64 0, i32 4
  store ptr %saved, ptr %state_field
  br label %run

run:
  %state = phi ptr [ null, %allocated ], [ %saved, %release_gil ]
  %main = load ptr, ptr %table
  %status = call i64 %main(ptr %call, ptr %buffers, ptr %sizes)
  br i1 %keeps_gil, label %ran, label %take_gil

take_gil:
  call void @PyEval_RestoreThread(ptr %state)
  br label %ran

ran:
  %detail = load i64, ptr %call
  switch i64 %status, label %fail [ i64 0, label %done
                                    i64 -2, label %interrupted ]

done:
  ret ptr %results

interrupted:
  call void @Py_DecRef(ptr %results)
  ret ptr null

no_memory:
  call void @PyErr_Clear()
  br label %fail

fail:
  %failure = phi i64 [ %status, %ran ], [ -1, %no_memory ]
  %failure_detail = phi i64 [ %detail, %ran ], [ 0, %no_memory ]
  call void @Py_DecRef(ptr %results)
  %raise_field = getelementptr %Table, ptr %table, i64 0, i32 7
  %raise = load ptr, ptr %raise_field
  %null = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %raise, ptr @two_integers, i64 %failure, i64 %failure_detail)
  ret ptr %null

decline:
  %error = call ptr @PyErr_Occurred()
  %raised = icmp ne ptr %error, null
  br i1 %raised, label %pass_on, label %none

pass_on:
  ret ptr null

none:
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  ret ptr @_Py_NoneStruct
}

; Where an operand's elements are, or null if it is not what the argument declares. A number may go into `cell`.
define internal ptr @data_of(ptr %table, ptr %argument, ptr %sizes, ptr %operand, ptr %cell) nounwind {
entry:
  %type_field = getelementptr %Object, ptr %operand, i64 0, i32 1
  %type = load ptr, ptr %type_field
  %is_ndarray = icmp eq ptr %type, @numpy_ndarray
  %is_memmap = icmp eq ptr %type, @numpy_memmap
  %is_array = or i1 %is_ndarray, %is_memmap
  br i1 %is_array, label %array, label %scalar

scalar:
  %number = tail call ptr @data_of_scalar(ptr %table, ptr %argument, ptr %operand, ptr %type, ptr %cell)
  ret ptr %number

array:
  %rank_field = getelementptr %Array, ptr %operand, i64 0, i32 2
  %narrow_rank = load i32, ptr %rank_field
  %rank = zext i32 %narrow_rank to i64
  %wanted_rank_field = getelementptr %Operand, ptr %argument, i64 0, i32 1
  %wanted_rank = load i64, ptr %wanted_rank_field
  %right_rank = icmp eq i64 %rank, %wanted_rank
  %flags_field = getelementptr %Array, ptr %operand, i64 0, i32 7
  %narrow_flags = load i32, ptr %flags_field
  %flags = zext i32 %narrow_flags to i64
  %wanted_flags_field = getelementptr %Operand, ptr %argument, i64 0, i32 3
  %wanted_flags = load i64, ptr %wanted_flags_field
  %present_flags = and i64 %flags, %wanted_flags
  %right_flags = icmp eq i64 %present_flags, %wanted_flags
  %plausible = and i1 %right_rank, %right_flags
  br i1 %plausible, label %check_dtype, label %unfit

check_dtype:
  %dtype_field = getelementptr %Array, ptr %operand, i64 0, i32 6
  %dtype = load ptr, ptr %dtype_field
  %wanted_dtype = load ptr, ptr %argument
  %same = icmp eq ptr %dtype, %wanted_dtype
  br i1 %same, label %check_axes, label %ask_numpy

ask_numpy:
  %answer = call i8 @PyArray_EquivTypes(ptr %dtype, ptr %wanted_dtype)
  %equivalent = icmp ne i8 %answer, 0
  br i1 %equivalent, label %check_axes, label %unfit

check_axes:
  %shape_field = getelementptr %Array, ptr %operand, i64 0, i32 3
  %shape = load ptr, ptr %shape_field
  %strides_field = getelementptr %Array, ptr %operand, i64 0, i32 4
  %strides = load ptr, ptr %strides_field
  %position_field = getelementptr %Operand, ptr %argument, i64 0, i32 2
  %position = load i64, ptr %position_field
  %wanted_shape = getelementptr i64, ptr %sizes, i64 %position
  %wanted_strides = getelementptr i64, ptr %wanted_shape, i64 %rank
  br label %next_axis

next_axis:
  %axis = phi i64 [ 0, %check_axes ], [ %following, %check_axis ]
  %laid_out = phi i1 [ true, %check_axes ], [ %still_laid_out, %check_axis ]
  %empty = phi i1 [ false, %check_axes ], [ %now_empty, %check_axis ]
  %more = icmp ult i64 %axis, %rank
  br i1 %more, label %check_axis, label %checked

check_axis:
  %size_place = getelementptr i64, ptr %shape, i64 %axis
  %size = load i64, ptr %size_place
  %wanted_size_place = getelementptr i64, ptr %wanted_shape, i64 %axis
  %wanted_size = load i64, ptr %wanted_size_place
  %stride_place = getelementptr i64, ptr %strides, i64 %axis
  %stride = load i64, ptr %stride_place
  %wanted_stride_place = getelementptr i64, ptr %wanted_strides, i64 %axis
  %wanted_stride = load i64, ptr %wanted_stride_place
  %right_stride = icmp eq i64 %stride, %wanted_stride
  %single = icmp eq i64 %size, 1
  %harmless = or i1 %right_stride, %single
  %still_laid_out = and i1 %laid_out, %harmless
  %zero = icmp eq i64 %size, 0
  %now_empty = or i1 %empty, %zero
  %following = add i64 %axis, 1
  %right_size = icmp eq i64 %size, %wanted_size
  br i1 %right_size, label %next_axis, label %unfit

checked:
  ; An empty array may have no data at all, and nothing reads the cell that stands in for it.
  %data_field = getelementptr %Array, ptr %operand, i64 0, i32 1
  %data = load ptr, ptr %data_field
  %data_if_fit = select i1 %laid_out, ptr %data, ptr null
  %result = select i1 %empty, ptr %cell, ptr %data_if_fit
  ret ptr %result

unfit:
  ret ptr null
}

define internal ptr @data_of_scalar(ptr %table, ptr %argument, ptr %operand, ptr %type, ptr %cell) nounwind {
entry:
  %overflow = alloca i32
  %value_field = getelementptr %Scalar, ptr %operand, i64 0, i32 1
  %wanted_type_field = getelementptr %Operand, ptr %argument, i64 0, i32 4
  %wanted_type = load ptr, ptr %wanted_type_field
  %conversion_field = getelementptr %Operand, ptr %argument, i64 0, i32 5
  %conversion = load i64, ptr %conversion_field
  %exact = icmp eq ptr %type, %wanted_type
  br i1 %exact, label %as_it_is, label %other_type

as_it_is:
  ret ptr %value_field

other_type:
  %needs_array = icmp eq ptr %wanted_type, null
  br i1 %needs_array, label %unfit, label %try_float

try_float:
  %is_float = icmp eq ptr %type, @PyFloat_Type
  br i1 %is_float, label %float, label %try_integer

float:
  %float_value = load double, ptr %value_field
  br label %real

try_integer:
  %is_int = icmp eq ptr %type, @PyLong_Type
  %is_bool = icmp eq ptr %type, @PyBool_Type
  %is_integer = or i1 %is_int, %is_bool
  br i1 %is_integer, label %integer, label %ask_python

integer:
  %integer_value = call i64 @PyLong_AsLongLongAndOverflow(ptr %operand, ptr %overflow)
  %overflowed = load i32, ptr %overflow
  %huge = icmp ne i32 %overflowed, 0
  br i1 %huge, label %ask_python, label %small_integer

small_integer:
  %as_real = sitofp i64 %integer_value to double  ; NumPy too goes through float64.
  %stays_integer = icmp eq i64 %conversion, 1
  br i1 %stays_integer, label %to_integer, label %real

to_integer:
  %least_field = getelementptr %Operand, ptr %argument, i64 0, i32 6
  %least = load i64, ptr %least_field
  %greatest_field = getelementptr %Operand, ptr %argument, i64 0, i32 7
  %greatest = load i64, ptr %greatest_field
  %not_below = icmp sge i64 %integer_value, %least
  %not_above = icmp sle i64 %integer_value, %greatest
  %in_range = and i1 %not_below, %not_above
  store i64 %integer_value, ptr %cell  ; Little-endian, so this is every narrower integer too.
  br i1 %in_range, label %done, label %unfit

real:
  %real_value = phi double [ %float_value, %float ], [ %as_real, %small_integer ]
  switch i64 %conversion, label %ask_python [ i64 8, label %to_float64
                                              i64 4, label %to_float32 ]

to_float64:
  store double %real_value, ptr %cell
  ret ptr %cell

to_float32:
  %rounded = fptrunc double %real_value to float
  store float %rounded, ptr %cell
  %magnitude = call float @llvm.fabs.f32(float %rounded)
  %finite = fcmp olt float %magnitude, 0x7FF0000000000000
  br i1 %finite, label %done, label %ask_python

ask_python:
  %convert_field = getelementptr %Table, ptr %table, i64 0, i32 8
  %convert = load ptr, ptr %convert_field
  %dtype = load ptr, ptr %argument
  %converted = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %convert, ptr @two_objects, ptr %operand, ptr %dtype)
  %raised = icmp eq ptr %converted, null
  %refused = icmp eq ptr %converted, @_Py_NoneStruct
  %no_value = or i1 %raised, %refused
  br i1 %no_value, label %drop, label %copy

copy:
  %bytes = call ptr @PyBytes_AsString(ptr %converted)
  %bits = load i64, ptr %bytes
  store i64 %bits, ptr %cell
  call void @Py_DecRef(ptr %converted)
  ret ptr %cell

drop:
  call void @Py_DecRef(ptr %converted)
  ret ptr null

done:
  ret ptr %cell

unfit:
  ret ptr null
}

; An ordinary array in C order that owns its data, or null. From 32 KiB on, the data comes from the pool.
define internal ptr @new_array(ptr %table, ptr %result, ptr %sizes) nounwind {
entry:
  %dtype = load ptr, ptr %result
  %rank_field = getelementptr %Operand, ptr %result, i64 0, i32 1
  %rank = load i64, ptr %rank_field
  %narrow_rank = trunc i64 %rank to i32
  %position_field = getelementptr %Operand, ptr %result, i64 0, i32 2
  %position = load i64, ptr %position_field
  %shape = getelementptr i64, ptr %sizes, i64 %position
  %bytes_place = getelementptr i64, ptr %shape, i64 %rank
  %bytes = load i64, ptr %bytes_place
  %large = icmp sge i64 %bytes, 32768
  br i1 %large, label %switch_allocator, label %create

switch_allocator:
  %allocator_field = getelementptr %Table, ptr %table, i64 0, i32 9
  %allocator = load ptr, ptr %allocator_field
  %replaced = call ptr @PyDataMem_SetHandler(ptr %allocator)
  %not_switched = icmp eq ptr %replaced, null
  br i1 %not_switched, label %fail, label %create

create:
  %usual = phi ptr [ null, %entry ], [ %replaced, %switch_allocator ]
  call void @Py_IncRef(ptr %dtype)
  %array = call ptr @PyArray_NewFromDescr(ptr @numpy_ndarray, ptr %dtype, i32 %narrow_rank, ptr %shape, ptr null, ptr null, i32 0, ptr null)
  br i1 %large, label %switch_back, label %done

switch_back:
  call void @PyErr_Clear()
  %ours = call ptr @PyDataMem_SetHandler(ptr %usual)
  call void @Py_DecRef(ptr %usual)
  call void @Py_DecRef(ptr %ours)
  br label %done

done:
  ret ptr %array

fail:
  ret ptr null
}
