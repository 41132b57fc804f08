; Each thread's last failure, for exports and for NeuralScript's interface.
;
; A thread-local variable would need either the dynamic loader's own library, or room that `dlopen` may not have.

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @pthread_key_create(ptr, ptr)
declare i32 @pthread_key_delete(i32)
declare ptr @pthread_getspecific(i32)
declare i32 @pthread_setspecific(i32, ptr)

; A status, the failure's number in the manifest, and its message.
%export.Failure = type { i32, i32, [2040 x i8] }

; One more than the key of each thread's failure, or 0 before the first.
@export.key = internal global i64 0

; This thread's last failure, or null if it has had none.
define internal ptr @export.last_failure() nounwind {
entry:
  %stored = load atomic i64, ptr @export.key acquire, align 8
  %has_key = icmp ne i64 %stored, 0
  br i1 %has_key, label %look, label %none
look:
  %wide = sub i64 %stored, 1
  %key = trunc i64 %wide to i32
  %failure = call ptr @pthread_getspecific(i32 %key)
  ret ptr %failure
none:
  ret ptr null
}

; Room for this thread's failure, or null. The C library frees it with the thread, even if this code is unloaded.
define internal ptr @export.new_failure() nounwind {
entry:
  %made = alloca i64
  store i64 0, ptr %made
  %stored = load atomic i64, ptr @export.key acquire, align 8
  %has_key = icmp ne i64 %stored, 0
  br i1 %has_key, label %allocate, label %create
create:
  %error = call i32 @pthread_key_create(ptr %made, ptr @free)
  %is_created = icmp eq i32 %error, 0
  br i1 %is_created, label %publish, label %none
publish:
  %mine = load i64, ptr %made
  %marked = add i64 %mine, 1
  %race = cmpxchg ptr @export.key, i64 0, i64 %marked acq_rel acquire
  %has_won = extractvalue { i64, i1 } %race, 1
  br i1 %has_won, label %allocate, label %withdraw
withdraw:
  %spare = trunc i64 %mine to i32
  call i32 @pthread_key_delete(i32 %spare)
  br label %allocate
allocate:
  %failure = call ptr @malloc(i64 2048)
  %current = load atomic i64, ptr @export.key acquire, align 8
  %wide = sub i64 %current, 1
  %key = trunc i64 %wide to i32
  %refusal = call i32 @pthread_setspecific(i32 %key, ptr %failure)
  %is_kept = icmp eq i32 %refusal, 0
  br i1 %is_kept, label %kept, label %lost
kept:
  ret ptr %failure
lost:
  call void @free(ptr %failure)
  br label %none
none:
  ret ptr null
}

; Note a failure, and give the place and the room for its message. With no memory for that, the room is 0.
define { ptr, i64 } @export.fail(i32 %status, i32 %number) nounwind {
entry:
  %old = call ptr @export.last_failure()
  %is_first = icmp eq ptr %old, null
  br i1 %is_first, label %make, label %note
make:
  %new = call ptr @export.new_failure()
  %is_lost = icmp eq ptr %new, null
  br i1 %is_lost, label %none, label %note
note:
  %failure = phi ptr [ %old, %entry ], [ %new, %make ]
  store i32 %status, ptr %failure
  %number_at = getelementptr %export.Failure, ptr %failure, i64 0, i32 1
  store i32 %number, ptr %number_at
  %text = getelementptr %export.Failure, ptr %failure, i64 0, i32 2
  %room = insertvalue { ptr, i64 } { ptr null, i64 2040 }, ptr %text, 0
  ret { ptr, i64 } %room
none:
  ret { ptr, i64 } zeroinitializer
}

; The message of this thread's last failure if that had this status, and otherwise `general`.
define ptr @export.message(i32 %status, ptr %general) nounwind {
entry:
  %failure = call ptr @export.last_failure()
  %has_failed = icmp ne ptr %failure, null
  br i1 %has_failed, label %compare, label %unknown
compare:
  %last = load i32, ptr %failure
  %is_same = icmp eq i32 %last, %status
  %text = getelementptr %export.Failure, ptr %failure, i64 0, i32 2
  %message = select i1 %is_same, ptr %text, ptr %general
  ret ptr %message
unknown:
  ret ptr %general
}

; The number of this thread's last failure, or -1.
define i32 @export.failure_number() nounwind {
entry:
  %failure = call ptr @export.last_failure()
  %has_failed = icmp ne ptr %failure, null
  br i1 %has_failed, label %read, label %none
read:
  %number_at = getelementptr %export.Failure, ptr %failure, i64 0, i32 1
  %number = load i32, ptr %number_at
  ret i32 %number
none:
  ret i32 -1
}

; No destructor of a key runs for the thread that ends the process or unloads the library.
define internal void @export.finish() nounwind {
entry:
  %failure = call ptr @export.last_failure()
  %stored = atomicrmw xchg ptr @export.key, i64 0 acq_rel
  %has_key = icmp ne i64 %stored, 0
  br i1 %has_key, label %release, label %done
release:
  call void @free(ptr %failure)
  %wide = sub i64 %stored, 1
  %key = trunc i64 %wide to i32
  call i32 @pthread_key_delete(i32 %key)
  br label %done
done:
  ret void
}

@export.at_unload = internal constant ptr @export.finish, section ".fini_array", align 8
