; Reporting a failure, which `exporting/failures.ll` keeps for each thread. A message is a format for `printf`.

define ptr @ns_last_error() nounwind {
  %text = call ptr @export.message(i32 -1, ptr @no_error)
  ret ptr %text
}

; What a function returns for a `message`, which is null if all went well.
define internal i32 @report(ptr %message) nounwind {
  %status = call i32 @report_detail(ptr %message, i64 0)
  ret i32 %status
}

; The same, for a message that may show a number.
define internal i32 @report_detail(ptr %message, i64 %detail) nounwind {
entry:
  %fine = icmp eq ptr %message, null
  br i1 %fine, label %succeed, label %fail

succeed:
  ret i32 0

fail:
  %room = call { ptr, i64 } @export.fail(i32 -1, i32 0)
  %text = extractvalue { ptr, i64 } %room, 0
  %length = extractvalue { ptr, i64 } %room, 1
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %text, i64 %length, ptr %message, i64 %detail)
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
