// RUN: fusile opt --target cpu:avx2 --pass fuse --pass plan-memory

// ----- a map overwrites its argument
// CHECK: call @kernel0(%arg0) {fusile.buffers = "argument0"}
// CHECK-NEXT: return
func.func @main(%arg0: tensor<64xf32>) -> (tensor<64xf32> {fusile.writes = 0 : i64}) {
  %0 = "fusile.exp"(%arg0) : (tensor<64xf32>) -> tensor<64xf32>
  return %0 : tensor<64xf32>
}

// ----- a reversal cannot
// CHECK: call @kernel0(%arg0) {fusile.buffers = "temporary0"}
// CHECK-NEXT: call @copy0(%0) {fusile.buffers = "argument0"}
func.func @main(%arg0: tensor<64xf32>) -> (tensor<64xf32> {fusile.writes = 0 : i64}) {
  %0 = "fusile.slice"(%arg0) {starts = [63], steps = [-1]} : (tensor<64xf32>) -> tensor<64xf32>
  return %0 : tensor<64xf32>
}

// ----- an argument that is not written is copied before an update
// CHECK: call @copy0(%arg0) {fusile.buffers = "result0"}
// CHECK-NEXT: call @kernel0(%0, %arg1) {fusile.buffers = "result0"}
func.func @main(%arg0: tensor<64xf32>, %arg1: tensor<2xf32>) -> tensor<64xf32> {
  %0 = "fusile.update_slice"(%arg0, %arg1) {starts = [3], steps = [1]} : (tensor<64xf32>, tensor<2xf32>) -> tensor<64xf32>
  return %0 : tensor<64xf32>
}

// ----- temporaries are reused
// CHECK: fusile.temporaries = [16384, 16384]
// CHECK-NEXT: "temporary0"
// CHECK-NEXT: "temporary1"
// CHECK-NEXT: "temporary0"
// CHECK-NEXT: "temporary1"
// CHECK-NEXT: "result0"
func.func @main(%arg0: tensor<64x64xf32>, %arg1: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %0 = "fusile.contract"(%arg0, %arg1) {subscripts = "ik,kj->ij"} : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  %1 = "fusile.contract"(%0, %arg1) {subscripts = "ik,kj->ij"} : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  %2 = "fusile.contract"(%1, %arg1) {subscripts = "ik,kj->ij"} : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  %3 = "fusile.contract"(%2, %arg1) {subscripts = "ik,kj->ij"} : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  %4 = "fusile.contract"(%3, %arg1) {subscripts = "ik,kj->ij"} : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  return %4 : tensor<64x64xf32>
}

// ----- a reshape is free
// CHECK: call @kernel0(%arg0) {fusile.buffers = "result0"}
// CHECK-NEXT: "fusile.reshape"(%0) {fusile.buffers = "result0"}
func.func @main(%arg0: tensor<8x8xf32>) -> tensor<64xf32> {
  %0 = "fusile.exp"(%arg0) : (tensor<8x8xf32>) -> tensor<8x8xf32>
  %1 = "fusile.reshape"(%0) : (tensor<8x8xf32>) -> tensor<64xf32>
  return %1 : tensor<64xf32>
}

// ----- two arguments swap through temporaries
// CHECK: call @copy0(%arg1) {fusile.buffers = "temporary0"}
// CHECK-NEXT: call @copy1(%arg0) {fusile.buffers = "temporary1"}
// CHECK-NEXT: "argument0"
// CHECK-NEXT: "argument1"
func.func @main(%arg0: tensor<8xf32>, %arg1: tensor<8xf32>) -> (tensor<8xf32> {fusile.writes = 0 : i64}, tensor<8xf32> {fusile.writes = 1 : i64}) {
  return %arg1, %arg0 : tensor<8xf32>, tensor<8xf32>
}
