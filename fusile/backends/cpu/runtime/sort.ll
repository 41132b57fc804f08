; A stable argsort of unsigned keys. The loader replaces BITS by their width, and WIDEN by their cast to 64 bits.
;
; It is a radix sort from the top digit down. Each level spreads its run over the range that the keys really have, so
; digits that do not vary cost nothing, and a run that is already in order stops at once. Short runs are ranked in
; vectors, with no branch that depends on a key.

declare iBITS @llvm.umin.iBITS(iBITS, iBITS)
declare iBITS @llvm.umax.iBITS(iBITS, iBITS)
declare <16 x iBITS> @llvm.masked.load.v16iBITS.p0(ptr, <16 x i1>, <16 x iBITS>)

; Write the ascending order of keys[0..n) to order[0..n). Both have room for 2n elements, and the keys are overwritten.
define void @fusile_argsortBITS(ptr %keys, ptr %order, i64 %n) nounwind {
entry:
  %spare_keys = getelementptr iBITS, ptr %keys, i64 %n
  %positions = getelementptr i64, ptr %order, i64 %n
  %empty = icmp sle i64 %n, 0
  br i1 %empty, label %done, label %number

number:
  %i = phi i64 [ 0, %entry ], [ %next, %number ]
  %place = getelementptr i64, ptr %positions, i64 %i
  store i64 %i, ptr %place
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %n
  br i1 %more, label %number, label %sort

sort:
  call void @sort(ptr %keys, ptr %positions, ptr %spare_keys, ptr %order, i64 %n, i1 false)
  br label %done

done:
  ret void
}

; Sort a run of n > 0 items by their keys. They end up in `items` if `in_place`, and otherwise in `spare_items`.
define internal void @sort(ptr %keys, ptr %items, ptr %spare_keys, ptr %spare_items, i64 %n, i1 %in_place) nounwind {
entry:
  %bytes = shl i64 %n, 3
  %short = icmp ule i64 %n, 16
  br i1 %short, label %rank, label %survey

survey:
  %i = phi i64 [ 0, %entry ], [ %next_i, %survey ]
  %previous = phi iBITS [ 0, %entry ], [ %key, %survey ]
  %low_so_far = phi iBITS [ -1, %entry ], [ %low, %survey ]
  %high_so_far = phi iBITS [ 0, %entry ], [ %high, %survey ]
  %descents_so_far = phi i64 [ 0, %entry ], [ %descents, %survey ]
  %key_place = getelementptr iBITS, ptr %keys, i64 %i
  %key = load iBITS, ptr %key_place
  %low = call iBITS @llvm.umin.iBITS(iBITS %low_so_far, iBITS %key)
  %high = call iBITS @llvm.umax.iBITS(iBITS %high_so_far, iBITS %key)
  %descends = icmp ult iBITS %key, %previous
  %descent = zext i1 %descends to i64
  %descents = add i64 %descents_so_far, %descent
  %next_i = add i64 %i, 1
  %more_keys = icmp ult i64 %next_i, %n
  br i1 %more_keys, label %survey, label %surveyed

surveyed:
  %ascending = icmp eq i64 %descents, 0
  br i1 %ascending, label %sorted_in_items, label %unsorted

unsorted:
  %descending = icmp eq i64 %descents, %i
  br i1 %descending, label %reverse, label %mixed

reverse:
  %j = phi i64 [ 0, %unsorted ], [ %next_j, %reverse ]
  %mirror = sub i64 %i, %j
  %from = getelementptr i64, ptr %items, i64 %mirror
  %item = load i64, ptr %from
  %to = getelementptr i64, ptr %spare_items, i64 %j
  store i64 %item, ptr %to
  %next_j = add i64 %j, 1
  %more_items = icmp ult i64 %next_j, %n
  br i1 %more_items, label %reverse, label %sorted_in_spare

mixed:
  %rank_limit = udiv i64 2048, BITS
  %modest = icmp ule i64 %n, %rank_limit
  br i1 %modest, label %rank, label %split

split:
  call void @split(ptr %keys, ptr %items, ptr %spare_keys, ptr %spare_items, i64 %n, i1 %in_place, iBITS %low, iBITS %high)
  ret void

rank:
  call void @rank(ptr %keys, ptr %items, ptr %spare_items, i64 %n)
  br label %sorted_in_spare

sorted_in_spare:
  br i1 %in_place, label %copy_back, label %done

copy_back:
  call ptr @memcpy(ptr %items, ptr %spare_items, i64 %bytes)
  ret void

sorted_in_items:
  br i1 %in_place, label %done, label %copy_over

copy_over:
  call ptr @memcpy(ptr %spare_items, ptr %items, i64 %bytes)
  ret void

done:
  ret void
}

; `sort`, for keys from `low` to `high`: move them to the spare side in buckets by their top digit, and sort each.
define internal void @split(ptr %keys, ptr %items, ptr %spare_keys, ptr %spare_items, i64 %n, i1 %in_place, iBITS %low, iBITS %high) nounwind {
entry:
  ; A bucket for every one or two keys, but no more than the caches can write to at once.
  %n_zeros = call i64 @llvm.ctlz.i64(i64 %n, i1 true)
  %n_bits = sub i64 63, %n_zeros
  %digit_bits = call i64 @llvm.smin.i64(i64 %n_bits, i64 11)
  %narrow_span = sub iBITS %high, %low
  %span = WIDEN iBITS %narrow_span to i64
  %span_zeros = call i64 @llvm.ctlz.i64(i64 %span, i1 true)
  %span_bits = sub i64 64, %span_zeros
  %excess = sub i64 %span_bits, %digit_bits
  %shift = call i64 @llvm.smax.i64(i64 %excess, i64 0)
  %last_digit = lshr i64 %span, %shift
  %buckets = add i64 %last_digit, 1
  %cursors = alloca i64, i64 %buckets
  %cursor_bytes = shl i64 %buckets, 3
  call ptr @memset(ptr %cursors, i32 0, i64 %cursor_bytes)
  br label %count

count:
  %c = phi i64 [ 0, %entry ], [ %next_c, %count ]
  %c_place = getelementptr iBITS, ptr %keys, i64 %c
  %c_key = load iBITS, ptr %c_place
  %c_offset = sub iBITS %c_key, %low
  %c_wide = WIDEN iBITS %c_offset to i64
  %c_digit = lshr i64 %c_wide, %shift
  %counter = getelementptr i64, ptr %cursors, i64 %c_digit
  %tally = load i64, ptr %counter
  %new_tally = add i64 %tally, 1
  store i64 %new_tally, ptr %counter
  %next_c = add i64 %c, 1
  %more_to_count = icmp ult i64 %next_c, %n
  br i1 %more_to_count, label %count, label %accumulate

accumulate:
  %a = phi i64 [ 0, %count ], [ %next_a, %accumulate ]
  %start = phi i64 [ 0, %count ], [ %next_start, %accumulate ]
  %a_place = getelementptr i64, ptr %cursors, i64 %a
  %size = load i64, ptr %a_place
  store i64 %start, ptr %a_place
  %next_start = add i64 %start, %size
  %next_a = add i64 %a, 1
  %more_to_accumulate = icmp ult i64 %next_a, %buckets
  br i1 %more_to_accumulate, label %accumulate, label %move

move:
  %m = phi i64 [ 0, %accumulate ], [ %next_m, %move ]
  %m_place = getelementptr iBITS, ptr %keys, i64 %m
  %key = load iBITS, ptr %m_place
  %item_place = getelementptr i64, ptr %items, i64 %m
  %item = load i64, ptr %item_place
  %m_offset = sub iBITS %key, %low
  %m_wide = WIDEN iBITS %m_offset to i64
  %m_digit = lshr i64 %m_wide, %shift
  %cursor = getelementptr i64, ptr %cursors, i64 %m_digit
  %position = load i64, ptr %cursor
  %next_position = add i64 %position, 1
  store i64 %next_position, ptr %cursor
  %key_home = getelementptr iBITS, ptr %spare_keys, i64 %position
  store iBITS %key, ptr %key_home
  %item_home = getelementptr i64, ptr %spare_items, i64 %position
  store i64 %item, ptr %item_home
  %next_m = add i64 %m, 1
  %more_to_move = icmp ult i64 %next_m, %n
  br i1 %more_to_move, label %move, label %moved

moved:
  %flipped = xor i1 %in_place, true
  br label %begin_run

; Each cursor is now its bucket's end. A run is one large bucket, or as many small ones as fill a vector.
begin_run:
  %begin = phi i64 [ 0, %moved ], [ %end, %sort_run ]
  %first_bucket = phi i64 [ 0, %moved ], [ %bucket, %sort_run ]
  br label %extend

extend:
  %bucket = phi i64 [ %first_bucket, %begin_run ], [ %next_bucket, %measure ]
  %end = phi i64 [ %begin, %begin_run ], [ %longer_end, %measure ]
  %unfinished = icmp ult i64 %bucket, %buckets
  br i1 %unfinished, label %measure, label %sort_run

measure:
  %end_place = getelementptr i64, ptr %cursors, i64 %bucket
  %longer_end = load i64, ptr %end_place
  %longer = sub i64 %longer_end, %begin
  %fits = icmp ule i64 %longer, 16
  %still_empty = icmp eq i64 %end, %begin
  %joins = or i1 %fits, %still_empty
  %next_bucket = add i64 %bucket, 1
  br i1 %joins, label %extend, label %sort_run

sort_run:
  %length = sub i64 %end, %begin
  %run_keys = getelementptr iBITS, ptr %spare_keys, i64 %begin
  %run_items = getelementptr i64, ptr %spare_items, i64 %begin
  %free_keys = getelementptr iBITS, ptr %keys, i64 %begin
  %free_items = getelementptr i64, ptr %items, i64 %begin
  call void @sort(ptr %run_keys, ptr %run_items, ptr %free_keys, ptr %free_items, i64 %length, i1 %flipped)
  %more_runs = icmp ult i64 %end, %n
  br i1 %more_runs, label %begin_run, label %done

done:
  ret void
}

; Put each of n > 0 items in its place in `sorted`, by counting the keys that go before its own, 16 items at a time.
define internal void @rank(ptr %keys, ptr %items, ptr %sorted, i64 %n) nounwind {
entry:
  %rank_memory = alloca <16 x i32>
  %n32 = trunc i64 %n to i32
  %n_lane = insertelement <16 x i32> poison, i32 %n32, i64 0
  %n_lanes = shufflevector <16 x i32> %n_lane, <16 x i32> poison, <16 x i32> zeroinitializer
  br label %block

block:
  %first = phi i64 [ 0, %entry ], [ %stop, %placed ]
  %lanes = phi <16 x i32> [ <i32 0, i32 1, i32 2, i32 3, i32 4, i32 5, i32 6, i32 7, i32 8, i32 9, i32 10, i32 11, i32 12, i32 13, i32 14, i32 15>, %entry ], [ %next_lanes, %placed ]
  %live = icmp slt <16 x i32> %lanes, %n_lanes
  %block_place = getelementptr iBITS, ptr %keys, i64 %first
  %mine = call <16 x iBITS> @llvm.masked.load.v16iBITS.p0(ptr align 4 %block_place, <16 x i1> %live, <16 x iBITS> zeroinitializer)
  br label %compare

compare:
  %j = phi i64 [ 0, %block ], [ %next_j, %compare ]
  %lead = phi <16 x i32> [ %lanes, %block ], [ %next_lead, %compare ]  ; How far each lane is past key j.
  %ranks_so_far = phi <16 x i32> [ zeroinitializer, %block ], [ %ranks, %compare ]
  %other_place = getelementptr iBITS, ptr %keys, i64 %j
  %other = load iBITS, ptr %other_place
  %other_lane = insertelement <16 x iBITS> poison, iBITS %other, i64 0
  %others = shufflevector <16 x iBITS> %other_lane, <16 x iBITS> poison, <16 x i32> zeroinitializer
  %less = icmp ult <16 x iBITS> %others, %mine
  %equal = icmp eq <16 x iBITS> %others, %mine
  %earlier = icmp sgt <16 x i32> %lead, zeroinitializer
  %wins_tie = and <16 x i1> %equal, %earlier
  %before = or <16 x i1> %less, %wins_tie
  %increments = zext <16 x i1> %before to <16 x i32>
  %ranks = add <16 x i32> %ranks_so_far, %increments
  %next_lead = sub <16 x i32> %lead, splat (i32 1)
  %next_j = add i64 %j, 1
  %more_keys = icmp ult i64 %next_j, %n
  br i1 %more_keys, label %compare, label %ranked

ranked:
  store <16 x i32> %ranks, ptr %rank_memory
  %block_end = add i64 %first, 16
  %stop = call i64 @llvm.smin.i64(i64 %block_end, i64 %n)
  br label %place

place:
  %i = phi i64 [ %first, %ranked ], [ %next_i, %place ]
  %lane = sub i64 %i, %first
  %rank_place = getelementptr i32, ptr %rank_memory, i64 %lane
  %rank = load i32, ptr %rank_place
  %item_place = getelementptr i64, ptr %items, i64 %i
  %item = load i64, ptr %item_place
  %home = getelementptr i64, ptr %sorted, i32 %rank
  store i64 %item, ptr %home
  %next_i = add i64 %i, 1
  %more_items = icmp ult i64 %next_i, %stop
  br i1 %more_items, label %place, label %placed

placed:
  %next_lanes = add <16 x i32> %lanes, splat (i32 16)
  %more_blocks = icmp ult i64 %stop, %n
  br i1 %more_blocks, label %block, label %done

done:
  ret void
}
