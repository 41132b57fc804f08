; Reading a file, and replacing one so that a reader, or a crash, finds all of the old contents or all of the new.

@for_reading = private constant [4 x i8] c"rbe\00"  ; "e": a program that the host starts does not inherit it
@for_creating = private constant [5 x i8] c"wbxe\00"  ; "x": it must not exist
@draft_format = private constant [19 x i8] c"%.*s.ns-%d-%lu.tmp\00"
@folder_format = private constant [6 x i8] c"%.*s.\00"
@drafts = internal global i64 0

; Read at most `room` bytes. It gives how many there were, or -1.
define internal i64 @read_file(ptr %path, ptr %to, i64 %room) nounwind {
entry:
  %file = call ptr @fopen(ptr %path, ptr @for_reading)
  %is_open = icmp ne ptr %file, null
  br i1 %is_open, label %read, label %refuse

read:
  %bytes = call i64 @fread(ptr %to, i64 1, i64 %room, ptr %file)
  %error = call i32 @ferror(ptr %file)
  call i32 @fclose(ptr %file)
  %is_read = icmp eq i32 %error, 0
  %answer = select i1 %is_read, i64 %bytes, i64 -1
  ret i64 %answer

refuse:
  ret i64 -1
}

; It gives why it could not, or null. A link is followed, and a file that is replaced hands on its permissions.
define internal ptr @write_file(ptr %path, ptr %contents, i64 %bytes) nounwind {
entry:
  %facts = alloca [256 x i8], align 8  ; a struct statx, which unlike a struct stat is the same on every CPU
  %resolved = alloca [4096 x i8]  ; PATH_MAX
  %error = call i32 @statx(i32 -100, ptr %path, i32 0, i32 3, ptr %facts)  ; AT_FDCWD, STATX_TYPE | STATX_MODE
  %exists = icmp eq i32 %error, 0
  br i1 %exists, label %examine, label %replace

examine:
  ; Renaming would destroy a device or a pipe.
  %mode_field = getelementptr i8, ptr %facts, i64 28
  %narrow_mode = load i16, ptr %mode_field
  %mode = zext i16 %narrow_mode to i32
  %kind = and i32 %mode, u0xF000  ; S_IFMT
  %is_plain = icmp eq i32 %kind, u0x8000  ; S_IFREG
  br i1 %is_plain, label %follow, label %refuse

follow:
  %old_permissions = and i32 %mode, 511
  %real = call ptr @realpath(ptr %path, ptr %resolved)
  %is_found = icmp ne ptr %real, null
  br i1 %is_found, label %replace, label %refuse

replace:
  %target = phi ptr [ %path, %entry ], [ %real, %follow ]
  %permissions = phi i32 [ -1, %entry ], [ %old_permissions, %follow ]
  %is_replaced = call i1 @replace(ptr %target, i32 %permissions, ptr %contents, i64 %bytes)
  %fault = select i1 %is_replaced, ptr null, ptr @cannot_write
  ret ptr %fault

refuse:
  ret ptr @not_a_file
}

; Write a draft in the same folder, and rename it. Negative `permissions` leave them to the umask.
define internal i1 @replace(ptr %path, i32 %permissions, ptr %contents, i64 %bytes) nounwind {
entry:
  %name = alloca [4160 x i8]  ; PATH_MAX, and room for the draft's own name
  %length = call i64 @strlen(ptr %path)
  %is_short = icmp ult i64 %length, 4096
  br i1 %is_short, label %locate, label %refuse

locate:
  %folder = call i32 @folder_length(ptr %path)
  %process = call i32 @getpid()
  br label %create

create:
  %number = atomicrmw add ptr @drafts, i64 1 monotonic
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %name, i64 4160, ptr @draft_format, i32 %folder, ptr %path,
                                          i32 %process, i64 %number)
  %draft = call ptr @fopen(ptr %name, ptr @for_creating)
  %is_open = icmp ne ptr %draft, null
  br i1 %is_open, label %write, label %not_created

not_created:
  %errno = call ptr @__errno_location()
  %reason = load i32, ptr %errno
  %is_taken = icmp eq i32 %reason, 17  ; EEXIST
  br i1 %is_taken, label %create, label %refuse

write:
  %is_written = call i1 @fill_and_close(ptr %draft, i32 %permissions, ptr %contents, i64 %bytes)
  br i1 %is_written, label %rename, label %discard

rename:
  %error = call i32 @rename(ptr %name, ptr %path)
  %is_renamed = icmp eq i32 %error, 0
  br i1 %is_renamed, label %settle, label %discard

settle:
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %name, i64 4160, ptr @folder_format, i32 %folder, ptr %path)
  call void @sync_folder(ptr %name)
  ret i1 true

discard:
  call i32 @unlink(ptr %name)
  br label %refuse

refuse:
  ret i1 false
}

; How much of a path is its folder, with the last slash.
define internal i32 @folder_length(ptr %path) nounwind {
  %slash = call ptr @strrchr(ptr %path, i32 47)
  %is_bare = icmp eq ptr %slash, null
  %start = ptrtoint ptr %path to i32
  %last = ptrtoint ptr %slash to i32
  %before = sub i32 %last, %start
  %through = add i32 %before, 1
  %length = select i1 %is_bare, i32 0, i32 %through
  ret i32 %length
}

; Whether the contents have reached the disk.
define internal i1 @fill_and_close(ptr %file, i32 %permissions, ptr %contents, i64 %bytes) nounwind {
entry:
  %descriptor = call i32 @fileno(ptr %file)
  %inherits = icmp sge i32 %permissions, 0
  br i1 %inherits, label %permit, label %write

permit:
  call i32 @fchmod(i32 %descriptor, i32 %permissions)  ; Some file systems have none, and refuse.
  br label %write

write:
  %written = call i64 @fwrite(ptr %contents, i64 1, i64 %bytes, ptr %file)
  %flush_error = call i32 @fflush(ptr %file)
  %sync_error = call i32 @fsync(i32 %descriptor)
  %close_error = call i32 @fclose(ptr %file)
  %early_error = or i32 %flush_error, %sync_error
  %error = or i32 %early_error, %close_error
  %is_whole = icmp eq i64 %written, %bytes
  %is_clean = icmp eq i32 %error, 0
  %is_safe = and i1 %is_whole, %is_clean
  ret i1 %is_safe
}

; Make a renaming last through a power cut. The new file is already in place, so a failure is not reported.
define internal void @sync_folder(ptr %path) nounwind {
entry:
  %folder = call ptr @fopen(ptr %path, ptr @for_reading)
  %is_open = icmp ne ptr %folder, null
  br i1 %is_open, label %sync, label %done

sync:
  %descriptor = call i32 @fileno(ptr %folder)
  call i32 @fsync(i32 %descriptor)
  call i32 @fclose(ptr %folder)
  br label %done

done:
  ret void
}
