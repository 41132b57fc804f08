; The pool as a NumPy `PyDataMem_Handler`. An array remembers its handler, and gives its data back when it dies.

@fusile_numpy_allocator = constant { [7 x i8], [120 x i8], i8, ptr, ptr, ptr, ptr, ptr } {
  [7 x i8] c"fusile\00", [120 x i8] zeroinitializer,  ; name
  i8 1,                                               ; version
  ptr null,                                           ; context
  ptr @numpy_malloc, ptr @numpy_calloc, ptr @numpy_realloc, ptr @numpy_free
}
@fusile_capsule_name = constant [12 x i8] c"mem_handler\00"

define internal ptr @numpy_malloc(ptr %context, i64 %bytes) nounwind {
  %block = tail call ptr @fusile_acquire(i64 %bytes)
  ret ptr %block
}

; NumPy has checked that the product does not overflow.
define internal ptr @numpy_calloc(ptr %context, i64 %count, i64 %size) nounwind {
entry:
  %bytes = mul i64 %count, %size
  %block = call ptr @fusile_acquire(i64 %bytes)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %done, label %clear

clear:
  call ptr @memset(ptr %block, i32 0, i64 %bytes)
  br label %done

done:
  ret ptr %block
}

define internal ptr @numpy_realloc(ptr %context, ptr %old, i64 %bytes) nounwind {
entry:
  %new = call ptr @fusile_acquire(i64 %bytes)
  %failed = icmp eq ptr %new, null
  %first = icmp eq ptr %old, null
  %nothing_to_move = or i1 %failed, %first
  br i1 %nothing_to_move, label %done, label %move

move:
  %capacity = call i64 @capacity(ptr %old)
  %kept = call i64 @llvm.smin.i64(i64 %capacity, i64 %bytes)
  call ptr @memcpy(ptr %new, ptr %old, i64 %kept)
  call void @fusile_release(ptr %old)
  br label %done

done:
  ret ptr %new
}

define internal void @numpy_free(ptr %context, ptr %block, i64 %bytes) nounwind {
  tail call void @fusile_release(ptr %block)
  ret void
}
