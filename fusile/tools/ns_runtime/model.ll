; A model's life, its weights and its lock. All that differs between networks is in the constants of `tables.py`.
;
; A model is one block: this header, and then each array that it keeps, on a cache line. An array's "place" is its
; distance in bytes from the header.

%Model = type {
  [64 x i8],  ; a pthread_rwlock_t
  [56 x i8],  ; the pthread_mutex_t at which callers queue for that
  i64         ; how many calls have woken experts, which seeds the next
}

; Whether `count` floats at `weights` can be all the weights. If not, that is reported.
define internal i1 @are_weights(ptr %weights, i64 %count) nounwind {
entry:
  %expected = call i64 @ns_weight_count_static()
  %is_right = icmp eq i64 %count, %expected
  %counted = call i1 @require(i1 %is_right, ptr @wrong_weight_count)
  br i1 %counted, label %look, label %refuse

look:
  %is_there = icmp ne ptr %weights, null
  %is_empty = icmp eq i64 %count, 0  ; An empty std::vector has a null pointer.
  %is_usable = or i1 %is_there, %is_empty
  %holds = call i1 @require(i1 %is_usable, ptr @null_pointer)
  ret i1 %holds

refuse:
  ret i1 false
}

define i64 @ns_weight_count_static() nounwind {
  %count = load i64, ptr @weight_count
  ret i64 %count
}

define ptr @ns_runtime_init(ptr %weights, i64 %count) nounwind {
entry:
  %result = alloca ptr
  %fit = call i1 @are_weights(ptr %weights, i64 %count)
  br i1 %fit, label %start, label %refuse

start:
  %status = call i64 @fusile_start()
  %is_suitable = icmp eq i64 %status, 0
  %started = call i1 @require(i1 %is_suitable, ptr @unsuitable_cpu)
  br i1 %started, label %allocate, label %refuse

allocate:
  %bytes = load i64, ptr @model_bytes
  %error = call i32 @posix_memalign(ptr %result, i64 64, i64 %bytes)
  %has_memory = icmp eq i32 %error, 0
  %allocated = call i1 @require(i1 %has_memory, ptr @out_of_memory)
  br i1 %allocated, label %fill, label %refuse

fill:
  %model = load ptr, ptr %result
  %queue = getelementptr %Model, ptr %model, i64 0, i32 1
  call i32 @pthread_rwlock_init(ptr %model, ptr null)
  call i32 @pthread_mutex_init(ptr %queue, ptr null)
  call void @start_afresh(ptr %model, ptr %weights)
  ret ptr %model

refuse:
  ret ptr null
}

define void @ns_free(ptr %model) nounwind {
entry:
  %nothing = icmp eq ptr %model, null
  br i1 %nothing, label %done, label %free

free:
  %queue = getelementptr %Model, ptr %model, i64 0, i32 1
  call i32 @pthread_mutex_destroy(ptr %queue)
  call i32 @pthread_rwlock_destroy(ptr %model)
  call void @free(ptr %model)
  br label %done

done:
  ret void
}

define i64 @ns_model_weight_count(ptr %model) nounwind {
  %is_given = call i1 @given(ptr %model, ptr %model)
  %count = call i64 @ns_weight_count_static()
  %answer = select i1 %is_given, i64 %count, i64 0
  ret i64 %answer
}

define ptr @ns_model_layout(ptr %model) nounwind {
  %is_given = call i1 @given(ptr %model, ptr %model)
  %answer = select i1 %is_given, ptr @layout, ptr null
  ret ptr %answer
}

define i32 @ns_model_get_weights(ptr %model, ptr %out, i64 %count) nounwind {
entry:
  %is_given = call i1 @given(ptr %model, ptr %model)
  br i1 %is_given, label %measure, label %refuse

measure:
  %fit = call i1 @are_weights(ptr %out, i64 %count)
  br i1 %fit, label %copy, label %refuse

copy:
  call void @lock(ptr %model, i1 false)
  call void @copy_weights(ptr %model, ptr %out, i1 false)
  call void @unlock(ptr %model)
  ret i32 0

refuse:
  ret i32 -1
}

; Give a model these weights, and put all else as it is before the first step.
define internal void @start_afresh(ptr %model, ptr %weights) nounwind {
entry:
  %births = getelementptr %Model, ptr %model, i64 0, i32 2
  store i64 0, ptr %births
  %arrays = getelementptr %Model, ptr %model, i64 1
  %bytes = load i64, ptr @model_bytes
  %array_bytes = sub i64 %bytes, 128
  call ptr @memset(ptr %arrays, i32 0, i64 %array_bytes)
  call void @copy_weights(ptr %model, ptr %weights, i1 true)
  %count = load i64, ptr @initial_count
  br label %test

test:
  %number = phi i64 [ 0, %entry ], [ %next, %copy ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %copy, label %done

copy:
  %row = getelementptr %Initial, ptr @initial, i64 %number
  %initial = load %Initial, ptr %row
  %place = extractvalue %Initial %initial, 0
  %value = extractvalue %Initial %initial, 1
  %length = extractvalue %Initial %initial, 2
  %array = getelementptr i8, ptr %model, i64 %place
  call ptr @memcpy(ptr %array, ptr %value, i64 %length)
  %next = add i64 %number, 1
  br label %test

done:
  ret void
}

; Copy each weight between the model and the one array that hosts and checkpoints have.
define internal void @copy_weights(ptr %model, ptr %flat, i1 %inwards) nounwind {
entry:
  %count = load i64, ptr @layout
  br label %test

test:
  %number = phi i64 [ 0, %entry ], [ %next, %copy ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %copy, label %done

copy:
  %row = getelementptr %Weight, ptr @weights, i64 %number
  %weight = load %Weight, ptr %row
  %offset = extractvalue %Weight %weight, 1
  %floats = extractvalue %Weight %weight, 2
  %place_field = getelementptr i64, ptr @weight_places, i64 %number
  %place = load i64, ptr %place_field
  %inside = getelementptr i8, ptr %model, i64 %place
  %outside = getelementptr float, ptr %flat, i64 %offset
  %to = select i1 %inwards, ptr %inside, ptr %outside
  %from = select i1 %inwards, ptr %outside, ptr %inside
  %bytes = mul i64 %floats, 4
  call ptr @memcpy(ptr %to, ptr %from, i64 %bytes)
  %next = add i64 %number, 1
  br label %test

done:
  ret void
}

; The C library's lock favours readers. A writer holds up the queue while it waits, so they cannot starve it.
define internal void @lock(ptr %model, i1 %writes) nounwind {
  %queue = getelementptr %Model, ptr %model, i64 0, i32 1
  %take = select i1 %writes, ptr @pthread_rwlock_wrlock, ptr @pthread_rwlock_rdlock
  call i32 @pthread_mutex_lock(ptr %queue)
  call i32 %take(ptr %model)
  call i32 @pthread_mutex_unlock(ptr %queue)
  ret void
}

define internal void @unlock(ptr %model) nounwind {
  call i32 @pthread_rwlock_unlock(ptr %model)
  ret void
}
