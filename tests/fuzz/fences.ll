; Stands in for the runtime's pool. Each block is mapped apart: a page for its sizes, a guard page, the pages that hold
; it, and another guard page. Blocks take turns to touch the first guard and the last. All else in their pages is junk
; that reads as NaN, and must be unchanged at the end: alignment can leave up to 63 bytes before the last guard.

declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @mprotect(ptr, i64, i32)
declare i32 @munmap(ptr, i64)
declare i32 @memcmp(ptr, ptr, i64)
declare void @abort()

@fenced_blocks = internal global i64 0

define ptr @fusile_acquire(i64 %bytes) nounwind {
entry:
  %padded = add i64 %bytes, 63
  %lines = and i64 %padded, -64
  %past = add i64 %lines, PAGE
  %last = sub i64 %past, 1
  %room = and i64 %last, -PAGE
  %fences = mul i64 PAGE, 3
  %length = add i64 %room, %fences
  %map = call ptr @mmap(ptr null, i64 %length, i32 0, i32 FLAGS, i32 -1, i64 0)
  %failed = icmp eq ptr %map, inttoptr (i64 -1 to ptr)
  br i1 %failed, label %refuse, label %open

open:
  %pages = getelementptr [PAGE x i8], ptr %map, i64 2
  call i32 @mprotect(ptr %map, i64 PAGE, i32 3)
  call i32 @mprotect(ptr %pages, i64 %room, i32 3)
  call ptr @memset(ptr %map, i32 255, i64 PAGE)
  call ptr @memset(ptr %pages, i32 255, i64 %room)
  store i64 %bytes, ptr %map
  %room_field = getelementptr i64, ptr %map, i64 1
  store i64 %room, ptr %room_field
  %number = atomicrmw add ptr @fenced_blocks, i64 1 monotonic
  %turn = urem i64 %number, 3
  %is_first = icmp eq i64 %turn, 0
  %spare = sub i64 %room, %lines
  %offset = select i1 %is_first, i64 0, i64 %spare
  %block = getelementptr i8, ptr %pages, i64 %offset
  ret ptr %block

refuse:
  ret ptr null
}

define void @fusile_release(ptr %block) nounwind {
entry:
  %nothing = icmp eq ptr %block, null
  br i1 %nothing, label %done, label %inspect

inspect:
  %address = ptrtoint ptr %block to i64
  %before = urem i64 %address, PAGE
  %back = sub i64 0, %before
  %pages = getelementptr i8, ptr %block, i64 %back
  %map = getelementptr [PAGE x i8], ptr %pages, i64 -2
  %bytes = load i64, ptr %map
  %room_field = getelementptr i64, ptr %map, i64 1
  %room = load i64, ptr %room_field
  %junk = getelementptr i64, ptr %map, i64 2
  %used = add i64 %before, %bytes
  %after = sub i64 %room, %used
  %end = getelementptr i8, ptr %block, i64 %bytes
  %front = call i1 @is_spoilt(ptr %pages, i64 %before, ptr %junk)
  %rear = call i1 @is_spoilt(ptr %end, i64 %after, ptr %junk)
  %spoilt = or i1 %front, %rear
  br i1 %spoilt, label %stop, label %unmap

unmap:
  %fences = mul i64 PAGE, 3
  %length = add i64 %room, %fences
  call i32 @munmap(ptr %map, i64 %length)
  br label %done

stop:
  call void @abort()
  unreachable

done:
  ret void
}

define internal i1 @is_spoilt(ptr %start, i64 %count, ptr %junk) nounwind {
  %most = sub i64 PAGE, 16
  %is_long = icmp ugt i64 %count, %most
  %compared = select i1 %is_long, i64 %most, i64 %count
  %order = call i32 @memcmp(ptr %start, ptr %junk, i64 %compared)
  %differs = icmp ne i32 %order, 0
  ret i1 %differs
}
