; What all kernels of a process share: the entry from Python, the heap of tapes and the threads.
; `$` stands for a prefix that names this version of the file.

declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyTuple_New(i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare ptr @PyBytes_AsString(ptr)
declare double @PyFloat_AsDouble(ptr)
declare i64 @PyLong_AsUnsignedLongLongMask(ptr)
declare i32 @PyObject_IsTrue(ptr)
declare ptr @PyFloat_FromDouble(double)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyLong_FromUnsignedLongLong(i64)
declare ptr @PyBool_FromLong(i64)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyErr_Occurred()
declare i32 @PyErr_BadArgument()
declare i32 @PyErr_CheckSignals()
declare void @Py_IncRef(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare ptr @PyMem_RawMalloc(i64)
declare i64 @PyThread_start_new_thread(ptr, ptr)
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)
declare void @PyThread_free_lock(ptr)
declare double @sin(double)
declare i32 @llvm.fshr.i32(i32, i32, i32)
declare i32 @llvm.cttz.i32(i32, i1)
declare i64 @llvm.smin.i64(i64, i64)

; ---- The entry: a METH_FASTCALL function whose `self` is a tuple (description, raiser, ...).
; The description holds the fields of %Kernel, then a letter for each argument and scalar result.

%Kernel = type { ptr, i64, i64, i64, i64, i64, i64 }
@two_integers = private constant [3 x i8] c"LL\00"

define ptr @$enter(ptr %self, ptr %args, i64 %given) nounwind {
start:
  %bytes = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %description = call ptr @PyBytes_AsString(ptr %bytes)
  %fields = load %Kernel, ptr %description, align 1
  %kernel = extractvalue %Kernel %fields, 0
  %count = extractvalue %Kernel %fields, 1
  %buffers = extractvalue %Kernel %fields, 2
  %scalars = extractvalue %Kernel %fields, 3
  %room = extractvalue %Kernel %fields, 4
  %is_brief = extractvalue %Kernel %fields, 5
  %data_offset = extractvalue %Kernel %fields, 6
  %letters = getelementptr %Kernel, ptr %description, i64 1
  %slots = alloca i64, i64 %room
  %fits = icmp eq i64 %given, %count
  br i1 %fits, label %next_argument, label %misfit
misfit:
  call i32 @PyErr_BadArgument()
  ret ptr null
next_argument:
  %i = phi i64 [0, %start], [%i_next, %unpacked]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %unpack, label %all_unpacked
unpack:
  %argument_at = getelementptr ptr, ptr %args, i64 %i
  %argument = load ptr, ptr %argument_at
  %slot = getelementptr i64, ptr %slots, i64 %i
  %letter_at = getelementptr i8, ptr %letters, i64 %i
  %letter = load i8, ptr %letter_at
  switch i8 %letter, label %from_integer [i8 97, label %from_array  i8 102, label %from_float  i8 98, label %from_bool]
from_array:
  %data_at = getelementptr i8, ptr %argument, i64 %data_offset
  %data = load ptr, ptr %data_at
  store ptr %data, ptr %slot
  br label %unpacked
from_float:
  %float = call double @PyFloat_AsDouble(ptr %argument)
  store double %float, ptr %slot
  br label %unpacked
from_bool:
  %truth = call i32 @PyObject_IsTrue(ptr %argument)
  %bool = sext i32 %truth to i64
  store i64 %bool, ptr %slot
  br label %unpacked
from_integer:
  %integer = call i64 @PyLong_AsUnsignedLongLongMask(ptr %argument)
  store i64 %integer, ptr %slot
  br label %unpacked
unpacked:
  %i_next = add i64 %i, 1
  br label %next_argument
all_unpacked:
  %error = call ptr @PyErr_Occurred()
  %is_sound = icmp eq ptr %error, null
  br i1 %is_sound, label %run, label %raised
run:
  %keeps_lock = icmp ne i64 %is_brief, 0
  br i1 %keeps_lock, label %with_lock, label %without_lock
with_lock:
  %brief_status = call i64 %kernel(ptr %slots)
  br label %ran
without_lock:
  %thread = call ptr @PyEval_SaveThread()
  %long_status = call i64 %kernel(ptr %slots)
  call void @PyEval_RestoreThread(ptr %thread)
  br label %ran
ran:
  %status = phi i64 [%brief_status, %with_lock], [%long_status, %without_lock]
  switch i64 %status, label %failed [i64 0, label %succeeded  i64 -1, label %raised]
failed:
  %raiser = call ptr @PyTuple_GetItem(ptr %self, i64 1)
  %shown = getelementptr i64, ptr %slots, i64 %count
  call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %raiser, ptr @two_integers, i64 %status, ptr %shown)
  br label %raised
raised:
  ret ptr null
succeeded:
  %length = add i64 %buffers, %scalars
  %first = sub i64 %count, %buffers
  %tuple = call ptr @PyTuple_New(i64 %length)
  %is_made = icmp ne ptr %tuple, null
  br i1 %is_made, label %next_result, label %raised
next_result:
  %j = phi i64 [0, %succeeded], [%j_next, %packed]
  %more_results = icmp ult i64 %j, %length
  br i1 %more_results, label %pack, label %all_packed
pack:
  %k = add i64 %first, %j
  %result_at = getelementptr i64, ptr %slots, i64 %k
  %bits = load i64, ptr %result_at
  %kind_at = getelementptr i8, ptr %letters, i64 %k
  %kind = load i8, ptr %kind_at
  switch i8 %kind, label %to_signed [i8 97, label %to_array  i8 102, label %to_float  i8 98, label %to_bool  i8 117, label %to_unsigned]
to_array:
  %buffer_at = getelementptr ptr, ptr %args, i64 %k
  %buffer = load ptr, ptr %buffer_at
  call void @Py_IncRef(ptr %buffer)
  br label %packed
to_float:
  %number = bitcast i64 %bits to double
  %as_float = call ptr @PyFloat_FromDouble(double %number)
  br label %packed
to_bool:
  %as_bool = call ptr @PyBool_FromLong(i64 %bits)
  br label %packed
to_unsigned:
  %as_unsigned = call ptr @PyLong_FromUnsignedLongLong(i64 %bits)
  br label %packed
to_signed:
  %as_signed = call ptr @PyLong_FromLongLong(i64 %bits)
  br label %packed
packed:
  %item = phi ptr [%buffer, %to_array], [%as_float, %to_float], [%as_bool, %to_bool], [%as_unsigned, %to_unsigned], [%as_signed, %to_signed]
  call i32 @PyTuple_SetItem(ptr %tuple, i64 %j, ptr %item)
  %j_next = add i64 %j, 1
  %is_item = icmp ne ptr %item, null
  br i1 %is_item, label %next_result, label %raised
all_packed:
  ret ptr %tuple
}

define i64 @$heed_signals() nounwind {
  %state = call i32 @PyGILState_Ensure()
  %outcome = call i32 @PyErr_CheckSignals()
  call void @PyGILState_Release(i32 %state)
  %status = sext i32 %outcome to i64
  ret i64 %status
}

; ---- sin(x + quarters * pi/2) for |x| >= 2**53, where C libraries can be several ulp off.
; The angle is an integer whose 256 bits make one turn, from 1280 bits of 2/pi.

define double @$far_sin(double %x, double %quarters) nounwind {
  %bits = bitcast double %x to i64
  %high = lshr i64 %bits, 52
  %exponent = and i64 %high, 2047
  %fraction = and i64 %bits, u0xFFFFFFFFFFFFF
  %size = or i64 %fraction, u0x10000000000000
  %negated = sub i64 0, %size
  %is_negative = icmp slt i64 %bits, 0
  %mantissa = select i1 %is_negative, i64 %negated, i64 %size
  %unclamped = sub i64 2101, %exponent
  %places = call i64 @llvm.smin.i64(i64 %unclamped, i64 1279)
  %wide_places = zext i64 %places to i1280
  %digits = lshr i1280 u0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163ABDEBBC561B7246E3A424DD2E006492EEA09D1921CFE1DEB1CB129A73EE88235F52EBB4484E99C7026B45F7E413991D639835339F49C845F8BBDF9283B1FF897FFDE05980FEF2F118B5A0A6D1F6D367ECF27CB09B74F463F669E5FEA2D7527BAC7EBE5F17B3D0739F78A5292EA6BFB5FB11F8D5D0856033046FC7B6BABF0CFBC209AF4361D, %wide_places
  %window = trunc i1280 %digits to i256
  %wide_mantissa = sext i64 %mantissa to i256
  %product = mul i256 %wide_mantissa, %window
  %count = fptoui double %quarters to i64
  %wide_count = zext i64 %count to i256
  %lead = shl i256 %wide_count, 254
  %angle = add i256 %product, %lead
  %half_turn = shl i256 1, 255
  %doubled = shl i256 %angle, 1
  %top_bits = xor i256 %angle, %doubled
  %is_behind = icmp slt i256 %top_bits, 0
  %mirrored = sub i256 %half_turn, %angle
  %folded = select i1 %is_behind, i256 %mirrored, i256 %angle
  %is_below = icmp slt i256 %folded, 0
  %opposite = sub i256 0, %folded
  %positive = select i1 %is_below, i256 %opposite, i256 %folded
  %first_bits = lshr i256 %positive, 192
  %second_bits = lshr i256 %positive, 128
  %first_word = trunc i256 %first_bits to i64
  %second_word = trunc i256 %second_bits to i64
  %first = uitofp i64 %first_word to double
  %second = uitofp i64 %second_word to double
  %rest = fmul double %second, 0x3BF0000000000000  ; 2**-64
  %sum = fadd double %first, %rest
  %radians = fmul double %sum, 0x3C1921FB54442D18  ; pi / 2**63
  %sine = call double @sin(double %radians)
  %negative = fneg double %sine
  %signed = select i1 %is_below, double %negative, double %sine
  %zero_if_finite = fsub double %x, %x
  %result = fadd double %signed, %zero_if_finite
  ret double %result
}

; ---- The heap: see runtime/heap.py. Gives the address of `wanted` new bytes, or 0.

define i64 @$allocate(ptr %heap, i64 %wanted) nounwind {
start:
  %newest_at = load ptr, ptr %heap
  %free_at = getelementptr i64, ptr %newest_at, i64 1
  %end_at = getelementptr i64, ptr %newest_at, i64 2
  %total_at = getelementptr i64, ptr %newest_at, i64 3
  %is_possible = icmp ult i64 %wanted, u0x1000000000000000
  br i1 %is_possible, label %measure, label %exhausted
measure:
  %padded = add i64 %wanted, 63
  %size = and i64 %padded, -64
  %free = load i64, ptr %free_at
  %end = load i64, ptr %end_at
  %needed = add i64 %free, %size
  %fits = icmp ult i64 %needed, %end
  br i1 %fits, label %take, label %grow
grow:
  %total = load i64, ptr %total_at
  %quarter = lshr i64 %total, 2
  %extra = add i64 %quarter, 4096
  %length = add i64 %size, %extra
  %block = call ptr @PyMem_RawMalloc(i64 %length)
  %is_null = icmp eq ptr %block, null
  br i1 %is_null, label %exhausted, label %link
link:
  %older = load ptr, ptr %newest_at
  store ptr %older, ptr %block
  store ptr %block, ptr %newest_at
  %address = ptrtoint ptr %block to i64
  %past_link = add i64 %address, 71
  %aligned = and i64 %past_link, -64
  %new_end = add i64 %address, %length
  store i64 %new_end, ptr %end_at
  %new_total = add i64 %total, %length
  store i64 %new_total, ptr %total_at
  br label %take
take:
  %result = phi i64 [%free, %measure], [%aligned, %link]
  %new_free = add i64 %result, %size
  store i64 %new_free, ptr %free_at
  ret i64 %result
exhausted:
  ret i64 0
}

; ---- Threads. One caller at a time offers up to 32 chunks; any other does its own alone.
; The caller works too, so it never waits for a helper that is slow to start. A forked child
; fills `crew` with zeros, which says that there are no helpers.

; 0 whether a caller has the crew, 1 function, 2 slots, 3 chunks, 4 threads, 5 status,
; 7 a bit for each chunk that is unclaimed, 9 chunks finished, 11 seats
%Seat = type { i64, ptr }  ; 0 absent, 1 awake or 2 asleep; and the lock to sleep on
%Crew = type { i64, ptr, ptr, i64, i64, i64, [8 x i64], i32, [8 x i64], i64, [8 x i64], [32 x %Seat] }
@$crew = global %Crew zeroinitializer, align 64

; Claim chunks until none is left. Each thread starts at its own share, whose data it may still hold.
define internal void @work(i64 %rank) nounwind {
start:
  %unclaimed = getelementptr %Crew, ptr @$crew, i32 0, i32 7
  br label %look
look:
  %left = load atomic i32, ptr %unclaimed seq_cst, align 4
  %is_over = icmp eq i32 %left, 0
  br i1 %is_over, label %end, label %admit
admit:
  %chunks = load atomic i64, ptr getelementptr (%Crew, ptr @$crew, i32 0, i32 3) monotonic, align 8
  %threads = load atomic i64, ptr getelementptr (%Crew, ptr @$crew, i32 0, i32 4) monotonic, align 8
  %is_wanted = icmp ult i64 %rank, %threads
  br i1 %is_wanted, label %claim, label %end
claim:
  %scaled = mul i64 %rank, %chunks
  %share = udiv i64 %scaled, %threads
  %own = trunc i64 %share to i32
  %turned = call i32 @llvm.fshr.i32(i32 %left, i32 %left, i32 %own)
  %distance = call i32 @llvm.cttz.i32(i32 %turned, i1 true)
  %sum = add i32 %own, %distance
  %number = and i32 %sum, 31
  %bit = shl i32 1, %number
  %others = xor i32 %bit, -1
  %before = atomicrmw and ptr %unclaimed, i32 %others seq_cst
  %was_there = and i32 %before, %bit
  %is_mine = icmp ne i32 %was_there, 0
  br i1 %is_mine, label %confirm, label %look
confirm:  ; the chunk may be of a later offer than the one that admitted this thread
  %threads_now = load atomic i64, ptr getelementptr (%Crew, ptr @$crew, i32 0, i32 4) monotonic, align 8
  %is_still_wanted = icmp ult i64 %rank, %threads_now
  br i1 %is_still_wanted, label %run, label %give_back
give_back:
  atomicrmw or ptr %unclaimed, i32 %bit seq_cst
  br label %end
run:
  %function = load ptr, ptr getelementptr (%Crew, ptr @$crew, i32 0, i32 1)
  %slots = load ptr, ptr getelementptr (%Crew, ptr @$crew, i32 0, i32 2)
  %chunk = zext i32 %number to i64
  %status = call i64 %function(ptr %slots, i64 %chunk, i64 %rank)
  %is_fine = icmp eq i64 %status, 0
  br i1 %is_fine, label %finish, label %report
report:
  atomicrmw max ptr getelementptr (%Crew, ptr @$crew, i32 0, i32 5), i64 %status seq_cst
  br label %finish
finish:
  atomicrmw add ptr getelementptr (%Crew, ptr @$crew, i32 0, i32 9), i64 1 seq_cst
  br label %look
end:
  ret void
}

; A helper spins briefly for more work, then sleeps, and ends after a second without any.
define internal void @serve(ptr %argument) nounwind {
start:
  %rank = ptrtoint ptr %argument to i64
  %state = getelementptr %Crew, ptr @$crew, i32 0, i32 11, i64 %rank, i32 0
  %lock_at = getelementptr %Crew, ptr @$crew, i32 0, i32 11, i64 %rank, i32 1
  %lock = load ptr, ptr %lock_at
  br label %busy
busy:
  call void @work(i64 %rank)
  br label %spin
spin:
  %spins = phi i64 [0, %busy], [%more_spins, %idle]
  %left = load atomic i32, ptr getelementptr (%Crew, ptr @$crew, i32 0, i32 7) seq_cst, align 4
  %threads = load atomic i64, ptr getelementptr (%Crew, ptr @$crew, i32 0, i32 4) monotonic, align 8
  %has_work = icmp ne i32 %left, 0
  %is_wanted = icmp ult i64 %rank, %threads
  %goes = and i1 %has_work, %is_wanted
  br i1 %goes, label %busy, label %idle
idle:
  ; PAUSE
  %more_spins = add i64 %spins, 1
  %is_patient = icmp ult i64 %more_spins, 2000
  br i1 %is_patient, label %spin, label %doze
doze:
  store atomic i64 2, ptr %state seq_cst, align 8
  br label %sleep
sleep:
  %outcome = call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 1000000, i32 0)
  %is_woken = icmp eq i32 %outcome, 1
  br i1 %is_woken, label %busy, label %retire
retire:
  %exchange = cmpxchg ptr %state, i64 2, i64 0 seq_cst seq_cst
  %has_left = extractvalue { i64, i1 } %exchange, 1
  br i1 %has_left, label %end, label %sleep
end:
  call void @PyThread_free_lock(ptr %lock)
  ret void
}

define internal ptr @held_lock() nounwind {
  %lock = call ptr @PyThread_allocate_lock()
  %is_made = icmp ne ptr %lock, null
  br i1 %is_made, label %hold, label %end
hold:
  call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 0, i32 0)
  br label %end
end:
  ret ptr %lock
}

define internal void @wake(i64 %rank) nounwind {
start:
  %state = getelementptr %Crew, ptr @$crew, i32 0, i32 11, i64 %rank, i32 0
  %lock_at = getelementptr %Crew, ptr @$crew, i32 0, i32 11, i64 %rank, i32 1
  %was = atomicrmw xchg ptr %state, i64 1 seq_cst
  switch i64 %was, label %end [i64 0, label %hire  i64 2, label %rouse]
rouse:
  %lock = load ptr, ptr %lock_at
  call void @PyThread_release_lock(ptr %lock)
  br label %end
hire:
  %new_lock = call ptr @held_lock()
  %is_made = icmp ne ptr %new_lock, null
  br i1 %is_made, label %launch, label %vacate
launch:
  store ptr %new_lock, ptr %lock_at
  %argument = inttoptr i64 %rank to ptr
  %thread = call i64 @PyThread_start_new_thread(ptr @serve, ptr %argument)
  %low = trunc i64 %thread to i32
  %is_refused = icmp eq i32 %low, -1
  br i1 %is_refused, label %refused, label %end
refused:
  call void @PyThread_free_lock(ptr %new_lock)
  br label %vacate
vacate:
  store atomic i64 0, ptr %state seq_cst, align 8
  br label %end
end:
  ret void
}

; Work, then wait for the last chunks: by spinning, which is quicker than to be woken, then in naps.
define internal void @await(i64 %chunks) nounwind {
start:
  br label %look
look:
  %spins = phi i64 [0, %start], [%more_spins, %spin], [%spins, %nap], [%spins, %tired]
  call void @work(i64 0)
  %finished = load atomic i64, ptr getelementptr (%Crew, ptr @$crew, i32 0, i32 9) seq_cst, align 8
  %is_over = icmp eq i64 %finished, %chunks
  br i1 %is_over, label %end, label %wait
wait:
  %is_patient = icmp ult i64 %spins, 5000
  br i1 %is_patient, label %spin, label %tired
spin:
  ; PAUSE
  %more_spins = add i64 %spins, 1
  br label %look
tired:
  %lock = call ptr @held_lock()
  %is_made = icmp ne ptr %lock, null
  br i1 %is_made, label %nap, label %look
nap:
  call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 20, i32 0)
  call void @PyThread_free_lock(ptr %lock)
  br label %look
end:
  ret void
}

; Run `function(slots, chunk, thread)` for each chunk; give the status of one that failed, or 0.
define i64 @$share(ptr %function, ptr %slots, i64 %chunks, i64 %allowed) nounwind {
start:
  %threads = call i64 @llvm.smin.i64(i64 %chunks, i64 %allowed)
  %is_shared = icmp sgt i64 %threads, 1
  br i1 %is_shared, label %ask, label %alone
ask:
  %exchange = cmpxchg ptr @$crew, i64 0, i64 1 seq_cst seq_cst
  %has_crew = extractvalue { i64, i1 } %exchange, 1
  br i1 %has_crew, label %offer, label %alone
offer:
  store ptr %function, ptr getelementptr (%Crew, ptr @$crew, i32 0, i32 1)
  store ptr %slots, ptr getelementptr (%Crew, ptr @$crew, i32 0, i32 2)
  store atomic i64 %chunks, ptr getelementptr (%Crew, ptr @$crew, i32 0, i32 3) monotonic, align 8
  store atomic i64 %threads, ptr getelementptr (%Crew, ptr @$crew, i32 0, i32 4) monotonic, align 8
  store i64 0, ptr getelementptr (%Crew, ptr @$crew, i32 0, i32 5)
  store i64 0, ptr getelementptr (%Crew, ptr @$crew, i32 0, i32 9)
  %beyond = shl i64 1, %chunks
  %all = sub i64 %beyond, 1
  %bits = trunc i64 %all to i32
  store atomic i32 %bits, ptr getelementptr (%Crew, ptr @$crew, i32 0, i32 7) seq_cst, align 4
  br label %call_helper
call_helper:
  %rank = phi i64 [1, %offer], [%next_rank, %call_helper]
  call void @wake(i64 %rank)
  %next_rank = add i64 %rank, 1
  %more = icmp slt i64 %next_rank, %threads
  br i1 %more, label %call_helper, label %join_in
join_in:
  call void @await(i64 %chunks)
  %shared_status = load i64, ptr getelementptr (%Crew, ptr @$crew, i32 0, i32 5)
  store atomic i64 0, ptr @$crew seq_cst, align 8
  ret i64 %shared_status
alone:
  %chunk = phi i64 [0, %start], [0, %ask], [%next_chunk, %alone]
  %status = call i64 %function(ptr %slots, i64 %chunk, i64 0)
  %next_chunk = add i64 %chunk, 1
  %is_fine = icmp eq i64 %status, 0
  %has_more = icmp slt i64 %next_chunk, %chunks
  %goes_on = and i1 %is_fine, %has_more
  br i1 %goes_on, label %alone, label %end
end:
  ret i64 %status
}
