; Each thread's latest error, a pointer to a constant text.
;
; A thread-local variable would need either the dynamic loader's own library, or room that `dlopen` may not have.

@error_key = internal global i32 -1  ; If none can be had, the C library refuses this one, and errors have no text.
@at_load = internal constant ptr @create_key, section ".init_array", align 8
@at_unload = internal constant ptr @delete_key, section ".fini_array", align 8

define internal void @create_key() nounwind {
  call i32 @pthread_key_create(ptr @error_key, ptr null)
  ret void
}

define internal void @delete_key() nounwind {
  %key = atomicrmw xchg ptr @error_key, i32 -1 monotonic
  call i32 @pthread_key_delete(i32 %key)
  ret void
}

define ptr @ns_last_error() nounwind {
  %key = load i32, ptr @error_key
  %message = call ptr @pthread_getspecific(i32 %key)
  %none = icmp eq ptr %message, null
  %text = select i1 %none, ptr @no_error, ptr %message
  ret ptr %text
}

; What a function returns for a `message`, which is null if all went well.
define internal i32 @report(ptr %message) nounwind {
entry:
  %fine = icmp eq ptr %message, null
  br i1 %fine, label %succeed, label %fail

succeed:
  ret i32 0

fail:
  %key = load i32, ptr @error_key
  call i32 @pthread_setspecific(i32 %key, ptr %message)
  ret i32 -1
}

; Whether `condition` holds. If not, `message` is reported.
define internal i1 @require(i1 %condition, ptr %message) nounwind {
  %fault = select i1 %condition, ptr null, ptr %message
  call i32 @report(ptr %fault)
  ret i1 %condition
}

; Whether neither pointer is null. If one is, that is reported.
define internal i1 @given(ptr %first, ptr %second) nounwind {
  %has_first = icmp ne ptr %first, null
  %has_second = icmp ne ptr %second, null
  %has_both = and i1 %has_first, %has_second
  %holds = call i1 @require(i1 %has_both, ptr @null_pointer)
  ret i1 %holds
}
