; The pool of temporaries, scratch space and large results. Writing to a fresh page costs a fault, so blocks are reused.
;
; Sizes round up to one of four classes for each power of two. Each class has a shelf of 32 places, each empty or
; holding a free block. A block moves on or off by one atomic operation, so there is no lock for a fork to strand.

; Lies just before the address that a block's user gets.
%Header = type { ptr, i64, i64 }  ; what to free, the capacity in bytes, the class

@fusile_retain_limit = global i64 0  ; How many bytes of free blocks may be kept.
@fusile_retained = global i64 0

@shelves = internal global [4096 x ptr] zeroinitializer, align 64  ; 128 classes, from 1.25 KiB to 4 TiB
@eviction_hand = internal global i64 0
@large_blocks_made = internal global i64 0

; At least `bytes` bytes, on a cache line, or null.
define ptr @fusile_acquire(i64 %bytes) nounwind {
entry:
  %absurd = icmp ugt i64 %bytes, u0x40000000000
  br i1 %absurd, label %refuse, label %classify

classify:
  %last_byte = sub i64 %bytes, 1
  %rounded = call i64 @llvm.smax.i64(i64 %last_byte, i64 1024)
  %zeros = call i64 @llvm.ctlz.i64(i64 %rounded, i1 true)
  %shift = sub i64 61, %zeros
  %top_bits = lshr i64 %rounded, %shift  ; from 4 to 7
  %quarters = add i64 %top_bits, 1
  %capacity = shl i64 %quarters, %shift
  %octave = shl i64 %shift, 2
  %unbiased = add i64 %octave, %top_bits
  %class = sub i64 %unbiased, 36
  br label %search

search:
  %position = phi i64 [ 0, %classify ], [ %next, %vacant ]
  %place = getelementptr [32 x ptr], ptr @shelves, i64 %class, i64 %position
  %used = call ptr @take(ptr %place)
  %none = icmp eq ptr %used, null
  br i1 %none, label %vacant, label %reuse

vacant:
  %next = add i64 %position, 1
  %more = icmp ult i64 %next, 32
  br i1 %more, label %search, label %make

reuse:
  ret ptr %used

make:
  %fresh = call ptr @make_block(i64 %capacity, i64 %class)
  %failed = icmp eq ptr %fresh, null
  br i1 %failed, label %retry, label %made

made:
  ret ptr %fresh

retry:
  call void @fusile_evict(i64 0)
  %second = call ptr @make_block(i64 %capacity, i64 %class)
  ret ptr %second

refuse:
  ret ptr null
}

; Give back a block from `fusile_acquire`, or null.
define void @fusile_release(ptr %block) nounwind {
entry:
  %nothing = icmp eq ptr %block, null
  br i1 %nothing, label %done, label %measure

measure:
  %capacity = call i64 @capacity(ptr %block)
  %class_field = getelementptr %Header, ptr %block, i64 -1, i32 2
  %class = load i64, ptr %class_field
  %limit = load i64, ptr @fusile_retain_limit
  %room = sub i64 %limit, %capacity
  %too_large = icmp slt i64 %room, 0
  br i1 %too_large, label %discard, label %make_room

make_room:
  call void @fusile_evict(i64 %room)
  br label %search

search:
  %position = phi i64 [ 0, %make_room ], [ %next, %occupied ]
  %place = getelementptr [32 x ptr], ptr @shelves, i64 %class, i64 %position
  %exchange = cmpxchg ptr %place, ptr null, ptr %block release monotonic
  %shelved = extractvalue { ptr, i1 } %exchange, 1
  br i1 %shelved, label %count, label %occupied

occupied:
  %next = add i64 %position, 1
  %more = icmp ult i64 %next, 32
  br i1 %more, label %search, label %discard

count:
  %before = atomicrmw add ptr @fusile_retained, i64 %capacity monotonic
  ret void

discard:
  call void @free_block(ptr %block)
  ret void

done:
  ret void
}

define internal i64 @capacity(ptr %block) nounwind {
  %field = getelementptr %Header, ptr %block, i64 -1, i32 1
  %capacity = load i64, ptr %field
  ret i64 %capacity
}

; The block at a place on a shelf, or null.
define internal ptr @take(ptr %place) nounwind {
entry:
  %seen = load atomic ptr, ptr %place monotonic, align 8
  %vacant = icmp eq ptr %seen, null
  br i1 %vacant, label %none, label %grab

grab:
  %block = atomicrmw xchg ptr %place, ptr null acquire
  %lost = icmp eq ptr %block, null
  br i1 %lost, label %none, label %taken

taken:
  %capacity = call i64 @capacity(ptr %block)
  %before = atomicrmw sub ptr @fusile_retained, i64 %capacity monotonic
  ret ptr %block

none:
  ret ptr null
}

; Free blocks until at most `goal` bytes are kept. The hand goes round the shelves, so sizes that fell out of use leave.
define void @fusile_evict(i64 %goal) nounwind {
entry:
  br label %test

test:
  %steps = phi i64 [ 0, %entry ], [ %next, %step ]
  %retained = load atomic i64, ptr @fusile_retained monotonic, align 8
  %over = icmp sgt i64 %retained, %goal
  %first_lap = icmp ult i64 %steps, 4096
  %continue = and i1 %over, %first_lap
  br i1 %continue, label %step, label %done

step:
  %hand = atomicrmw add ptr @eviction_hand, i64 1 monotonic
  %position = and i64 %hand, 4095
  %place = getelementptr ptr, ptr @shelves, i64 %position
  %block = call ptr @take(ptr %place)
  call void @free_block(ptr %block)
  %next = add i64 %steps, 1
  br label %test

done:
  ret void
}

define internal ptr @make_block(i64 %capacity, i64 %class) nounwind {
entry:
  %result = alloca ptr
  %large = icmp uge i64 %capacity, u0x200000
  br i1 %large, label %stagger, label %allocate

stagger:
  ; Large blocks start on a huge page. Were their data at one offset too, they would compete for the same cache sets.
  %number = atomicrmw add ptr @large_blocks_made, i64 1 monotonic
  %stride = mul i64 %number, 1600
  %from_middle = add i64 %stride, 2048
  %within_page = and i64 %from_middle, 4095
  %staggered = add i64 %within_page, 64
  br label %allocate

allocate:
  %offset = phi i64 [ 64, %entry ], [ %staggered, %stagger ]
  %alignment = phi i64 [ 64, %entry ], [ u0x200000, %stagger ]
  %size = add i64 %capacity, %offset
  %error = call i32 @posix_memalign(ptr %result, i64 %alignment, i64 %size)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %refuse, label %allocated

allocated:
  %start = load ptr, ptr %result
  br i1 %large, label %advise, label %label

advise:
  %ignored = call i32 @madvise(ptr %start, i64 %size, i32 14)  ; MADV_HUGEPAGE, which other systems than Linux refuse
  br label %label

label:
  %block = getelementptr i8, ptr %start, i64 %offset
  %start_field = getelementptr %Header, ptr %block, i64 -1, i32 0
  store ptr %start, ptr %start_field
  %capacity_field = getelementptr %Header, ptr %block, i64 -1, i32 1
  store i64 %capacity, ptr %capacity_field
  %class_field = getelementptr %Header, ptr %block, i64 -1, i32 2
  store i64 %class, ptr %class_field
  ret ptr %block

refuse:
  ret ptr null
}

define internal void @free_block(ptr %block) nounwind {
entry:
  %nothing = icmp eq ptr %block, null
  br i1 %nothing, label %done, label %free

free:
  %start_field = getelementptr %Header, ptr %block, i64 -1, i32 0
  %start = load ptr, ptr %start_field
  call void @free(ptr %start)
  br label %done

done:
  ret void
}
