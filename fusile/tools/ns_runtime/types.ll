; The rows of the tables that `tables.py` writes for each network.

%Weight = type { ptr, i64, i64 }  ; an ns_weight_desc
%Initial = type { i64, ptr, i64 }  ; an array that does not start as zeros: its place, its first value, its bytes

; Where an argument of a program lies: the number of one of the call's bases, and a distance from that in bytes.
%Operand = type { i64, i64 }
%Bases = type [4 x ptr]  ; the model, the input, the labels, and the call's scalars, each in 8 bytes

; A compiled method. One that the network lacks is all zeros.
%Method = type {
  ptr,  ; 0: what checks the program's assumptions and gathers its buffers, as `exporting/operands.py` describes
  ptr,  ; 1: the program
  ptr,  ; 2: an %Operand for each parameter of the first
  i64,  ; 3: how many those are
  i64,  ; 4: the program's arguments, after which comes its one result
  i64,  ; 5: its symbols
  i64,  ; 6: the bytes of scratch memory for gathering
  i64,  ; 7: where in that the result's length in bytes is left
  ptr,  ; 8: a message for each assumption
  ptr,  ; 9: a message for each of the program's checks
  i64,  ; 10: the floats in a row of the input
  i64   ; 11: the most rows that can be counted
}
