; The CPUs and the memory that this process may use, as `host.py` finds them. `root` goes before the path of each file.

declare ptr @getenv(ptr)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i64 @sysconf(i32)
declare i32 @sysinfo(ptr)
declare ptr @fopen(ptr, ptr)
declare ptr @fgets(ptr, i32, ptr)
declare i32 @fclose(ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @sscanf(ptr, ptr, ...)
declare i32 @snprintf(ptr, i64, ptr, ...)
declare ptr @strrchr(ptr, i32)
declare ptr @strstr(ptr, ptr)
declare i64 @llvm.ctpop.i64(i64)

; A controller's name, and the files that hold its limit. The limit is the first number in them over the second, or 1.
%Controller = type { ptr, ptr, ptr, ptr }  ; the name; the file in version 2; the two files in version 1
%SystemInfo = type { [8 x i64], i64, [4 x i64], i32, [16 x i8] }  ; `totalswap` is field 1, and `mem_unit` field 3

@cpu_controller = internal constant %Controller { ptr @cpu_name, ptr @cpu_max, ptr @cpu_quota, ptr @cpu_period }
@memory_controller = internal constant %Controller { ptr @memory_name, ptr @memory_max, ptr @memory_limit, ptr @nothing }

@nothing = private constant [1 x i8] zeroinitializer
@cpu_name = private constant [4 x i8] c"cpu\00"
@cpu_max = private constant [8 x i8] c"cpu.max\00"
@cpu_quota = private constant [17 x i8] c"cpu.cfs_quota_us\00"
@cpu_period = private constant [18 x i8] c"cpu.cfs_period_us\00"
@memory_name = private constant [7 x i8] c"memory\00"
@memory_max = private constant [11 x i8] c"memory.max\00"
@memory_limit = private constant [22 x i8] c"memory.limit_in_bytes\00"
@threads_variable = private constant [15 x i8] c"FUSILE_THREADS\00"
@for_reading = private constant [3 x i8] c"re\00"
@groups_path = private constant [20 x i8] c"%s/proc/self/cgroup\00"
@limit_path = private constant [25 x i8] c"%s/sys/fs/cgroup/%s%s/%s\00"
@number_alone = private constant [8 x i8] c"%ld %1s\00"
@two_numbers = private constant [8 x i8] c"%ld %ld\00"
@version_1_line = private constant [23 x i8] c"%*d:%255[^:]:%4095[^\0A]\00"
@version_2_line = private constant [15 x i8] c"%*d::%4095[^\0A]\00"
@between_commas = private constant [5 x i8] c",%s,\00"

; FUSILE_THREADS if it is a whole number from 1 to 1024, and otherwise the usable CPUs.
define i64 @fusile_thread_count(ptr %root) nounwind cold {
entry:
  %number = alloca i64
  %rest = alloca [2 x i8]
  %text = call ptr @getenv(ptr @threads_variable)
  %is_unset = icmp eq ptr %text, null
  br i1 %is_unset, label %count, label %parse

parse:
  %fields = call i32 (ptr, ptr, ...) @sscanf(ptr %text, ptr @number_alone, ptr %number, ptr %rest)
  %is_number = icmp eq i32 %fields, 1
  br i1 %is_number, label %check, label %count

check:
  %chosen = load i64, ptr %number
  %workers = sub i64 %chosen, 1
  %is_valid = icmp ult i64 %workers, 1024
  br i1 %is_valid, label %obey, label %count

obey:
  ret i64 %chosen

count:
  %allowed = call i64 @allowed_cpus()
  %few = call i64 @llvm.smin.i64(i64 %allowed, i64 1024)
  %usable = call i64 @cgroup_limit(ptr %root, ptr @cpu_controller, i64 %few)
  %some = call i64 @llvm.smax.i64(i64 %usable, i64 1)
  ret i64 %some
}

define i64 @fusile_total_memory(ptr %root) nounwind cold {
  %pages = call i64 @sysconf(i32 85)       ; _SC_PHYS_PAGES
  %page_bytes = call i64 @sysconf(i32 30)  ; _SC_PAGESIZE
  %physical = mul i64 %pages, %page_bytes
  %usable = call i64 @cgroup_limit(ptr %root, ptr @memory_controller, i64 %physical)
  ret i64 %usable
}

define internal i64 @swap_bytes() nounwind cold {
  %info = alloca %SystemInfo
  store %SystemInfo zeroinitializer, ptr %info
  call i32 @sysinfo(ptr %info)
  %units_field = getelementptr %SystemInfo, ptr %info, i64 0, i32 1
  %units = load i64, ptr %units_field
  %unit_field = getelementptr %SystemInfo, ptr %info, i64 0, i32 3
  %unit = load i32, ptr %unit_field
  %wide_unit = zext i32 %unit to i64
  %bytes = mul i64 %units, %wide_unit
  ret i64 %bytes
}

define internal i64 @allowed_cpus() nounwind cold {
entry:
  %mask = alloca [128 x i64]
  call ptr @memset(ptr %mask, i32 0, i64 1024)
  call i32 @sched_getaffinity(i32 0, i64 1024, ptr %mask)
  br label %count

count:
  %position = phi i64 [ 0, %entry ], [ %next, %count ]
  %before = phi i64 [ 0, %entry ], [ %total, %count ]
  %place = getelementptr i64, ptr %mask, i64 %position
  %word = load i64, ptr %place
  %bits = call i64 @llvm.ctpop.i64(i64 %word)
  %total = add i64 %before, %bits
  %next = add i64 %position, 1
  %more = icmp ult i64 %next, 128
  br i1 %more, label %count, label %done

done:
  ret i64 %total
}

; The least of `most` and a controller's limits on this process's cgroup and on those above it.
define internal i64 @cgroup_limit(ptr %root, ptr %controller, i64 %most) nounwind cold {
entry:
  %line = alloca [4096 x i8]
  %group = alloca [4096 x i8]
  %listed = alloca [256 x i8]
  %padded_list = alloca [260 x i8]
  %padded_name = alloca [16 x i8]
  %least = alloca i64
  store i64 %most, ptr %least
  %fields = load %Controller, ptr %controller
  %name = extractvalue %Controller %fields, 0
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %padded_name, i64 16, ptr @between_commas, ptr %name)
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %line, i64 4096, ptr @groups_path, ptr %root)
  %file = call ptr @fopen(ptr %line, ptr @for_reading)
  %is_missing = icmp eq ptr %file, null
  br i1 %is_missing, label %done, label %next_line

next_line:
  %read = call ptr @fgets(ptr %line, i32 4096, ptr %file)
  %is_end = icmp eq ptr %read, null
  br i1 %is_end, label %close, label %try_version_2

try_version_2:
  %found_2 = call i32 (ptr, ptr, ...) @sscanf(ptr %line, ptr @version_2_line, ptr %group)
  %is_version_2 = icmp eq i32 %found_2, 1
  br i1 %is_version_2, label %version_2, label %try_version_1

version_2:
  %only = extractvalue %Controller %fields, 1
  call void @climb(ptr %root, ptr @nothing, ptr %group, ptr %only, ptr @nothing, ptr %least)
  br label %next_line

try_version_1:
  %found_1 = call i32 (ptr, ptr, ...) @sscanf(ptr %line, ptr @version_1_line, ptr %listed, ptr %group)
  %is_version_1 = icmp eq i32 %found_1, 2
  br i1 %is_version_1, label %match, label %next_line

match:
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %padded_list, i64 260, ptr @between_commas, ptr %listed)
  %mention = call ptr @strstr(ptr %padded_list, ptr %padded_name)
  %is_other = icmp eq ptr %mention, null
  br i1 %is_other, label %next_line, label %version_1

version_1:
  %first = extractvalue %Controller %fields, 2
  %second = extractvalue %Controller %fields, 3
  call void @climb(ptr %root, ptr %name, ptr %group, ptr %first, ptr %second, ptr %least)
  br label %next_line

close:
  call i32 @fclose(ptr %file)
  br label %done

done:
  %limit = load i64, ptr %least
  ret i64 %limit
}

; Lower `least` to the limit of `group`, rounded up, and then cut the path short and go on.
define internal void @climb(ptr %root, ptr %mount, ptr %group, ptr %first, ptr %second, ptr %least) nounwind cold {
entry:
  %path = alloca [8192 x i8]
  %amount_cell = alloca i64
  %period_cell = alloca i64
  br label %read

read:
  store i64 -1, ptr %amount_cell
  store i64 1, ptr %period_cell
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %path, i64 8192, ptr @limit_path, ptr %root, ptr %mount, ptr %group, ptr %first)
  call void @read_numbers(ptr %path, ptr %amount_cell, ptr %period_cell)
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %path, i64 8192, ptr @limit_path, ptr %root, ptr %mount, ptr %group, ptr %second)
  call void @read_numbers(ptr %path, ptr %period_cell, ptr %period_cell)
  %amount = load i64, ptr %amount_cell
  %period = load i64, ptr %period_cell
  %has_amount = icmp sgt i64 %amount, 0
  %has_period = icmp sgt i64 %period, 0
  %is_limited = and i1 %has_amount, %has_period
  br i1 %is_limited, label %lower, label %go_up

lower:
  %less = sub i64 %amount, 1
  %whole = udiv i64 %less, %period
  %limit = add i64 %whole, 1
  %before = load i64, ptr %least
  %after = call i64 @llvm.smin.i64(i64 %before, i64 %limit)
  store i64 %after, ptr %least
  br label %go_up

go_up:
  %slash = call ptr @strrchr(ptr %group, i32 47)
  %is_top = icmp eq ptr %slash, null
  br i1 %is_top, label %done, label %cut

cut:
  store i8 0, ptr %slash
  br label %read

done:
  ret void
}

; Store as many of two numbers as a file starts with. A folder has none.
define internal void @read_numbers(ptr %path, ptr %first, ptr %second) nounwind cold {
entry:
  %file = call ptr @fopen(ptr %path, ptr @for_reading)
  %is_missing = icmp eq ptr %file, null
  br i1 %is_missing, label %done, label %read

read:
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @two_numbers, ptr %first, ptr %second)
  call i32 @fclose(ptr %file)
  br label %done

done:
  ret void
}
