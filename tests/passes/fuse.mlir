// RUN: fusile opt --target cpu:avx2 --pass fuse

// ----- softmax is one kernel
// CHECK: call @kernel0
// CHECK-NEXT: return
// CHECK: fusile.anchor = "reduction"
func.func @main(%arg0: tensor<512x512xf32>) -> tensor<512x512xf32> {
  %0 = "fusile.tanh"(%arg0) : (tensor<512x512xf32>) -> tensor<512x512xf32>
  %1 = "fusile.reduce"(%0) {axes = [1], combine = "maximum"} : (tensor<512x512xf32>) -> tensor<512xf32>
  %2 = "fusile.broadcast"(%1) {axes = [0]} : (tensor<512xf32>) -> tensor<512x512xf32>
  %3 = "fusile.subtract"(%0, %2) : (tensor<512x512xf32>, tensor<512x512xf32>) -> tensor<512x512xf32>
  %4 = "fusile.exp"(%3) : (tensor<512x512xf32>) -> tensor<512x512xf32>
  %5 = "fusile.reduce"(%4) {axes = [1], combine = "add"} : (tensor<512x512xf32>) -> tensor<512xf32>
  %6 = "fusile.broadcast"(%5) {axes = [0]} : (tensor<512xf32>) -> tensor<512x512xf32>
  %7 = "fusile.divide"(%4, %6) : (tensor<512x512xf32>, tensor<512x512xf32>) -> tensor<512x512xf32>
  return %7 : tensor<512x512xf32>
}

// ----- a contraction takes its prologue and epilogue
// CHECK: call @kernel0
// CHECK-NEXT: return
// CHECK: fusile.anchor = "contraction"
func.func @main(%arg0: tensor<256x256xf32>, %arg1: tensor<256x256xf32>, %arg2: tensor<256xf32>) -> tensor<256x256xf32> {
  %0 = "fusile.negative"(%arg0) : (tensor<256x256xf32>) -> tensor<256x256xf32>
  %1 = "fusile.contract"(%0, %arg1) {subscripts = "ik,kj->ij"} : (tensor<256x256xf32>, tensor<256x256xf32>) -> tensor<256x256xf32>
  %2 = "fusile.broadcast"(%arg2) {axes = [1]} : (tensor<256xf32>) -> tensor<256x256xf32>
  %3 = "fusile.add"(%1, %2) : (tensor<256x256xf32>, tensor<256x256xf32>) -> tensor<256x256xf32>
  %4 = "fusile.tanh"(%3) : (tensor<256x256xf32>) -> tensor<256x256xf32>
  return %4 : tensor<256x256xf32>
}

// ----- between two contractions a map is the epilogue
// CHECK: @kernel0(%{{.*}}fusile.reason = "it finishes one contraction
// CHECK-NEXT: "fusile.contract"
// CHECK-NEXT: "fusile.absolute"
func.func @main(%arg0: tensor<256x256xf32>, %arg1: tensor<256x256xf32>) -> tensor<256x256xf32> {
  %0 = "fusile.contract"(%arg1, %arg0) {subscripts = "ik,kj->ij"} : (tensor<256x256xf32>, tensor<256x256xf32>) -> tensor<256x256xf32>
  %1 = "fusile.absolute"(%0) : (tensor<256x256xf32>) -> tensor<256x256xf32>
  %2 = "fusile.contract"(%1, %arg0) {subscripts = "ik,kj->ij"} : (tensor<256x256xf32>, tensor<256x256xf32>) -> tensor<256x256xf32>
  return %2 : tensor<256x256xf32>
}

// ----- a stencil in a copy is one kernel
// CHECK: call @kernel0
// CHECK-NEXT: return
// CHECK: fusile.anchor = "map"
func.func @main(%arg0: tensor<4096xf32>) -> tensor<4096xf32> {
  %0 = "fusile.slice"(%arg0) {starts = [0], steps = [1]} : (tensor<4096xf32>) -> tensor<4094xf32>
  %1 = "fusile.slice"(%arg0) {starts = [2], steps = [1]} : (tensor<4096xf32>) -> tensor<4094xf32>
  %2 = "fusile.add"(%0, %1) : (tensor<4094xf32>, tensor<4094xf32>) -> tensor<4094xf32>
  %3 = "fusile.update_slice"(%arg0, %2) {starts = [1], steps = [1]} : (tensor<4096xf32>, tensor<4094xf32>) -> tensor<4096xf32>
  return %3 : tensor<4096xf32>
}

// ----- a value that is also a result is stored on the way
// CHECK: %0:2 = call @kernel0
// CHECK-NEXT: return
func.func @main(%arg0: tensor<4096xf32>) -> (tensor<4096xf32>, tensor<4096xf32>) {
  %0 = "fusile.exp"(%arg0) : (tensor<4096xf32>) -> tensor<4096xf32>
  %1 = "fusile.sin"(%0) : (tensor<4096xf32>) -> tensor<4096xf32>
  return %0, %1 : tensor<4096xf32>, tensor<4096xf32>
}

// ----- siblings share a pass
// CHECK: %0:2 = call @kernel0(%arg0)
// CHECK-NEXT: return
func.func @main(%arg0: tensor<64x64xf32>) -> (tensor<64xf32>, tensor<64xf32>) {
  %0 = "fusile.reduce"(%arg0) {axes = [1], combine = "add"} : (tensor<64x64xf32>) -> tensor<64xf32>
  %1 = "fusile.reduce"(%arg0) {axes = [1], combine = "maximum"} : (tensor<64x64xf32>) -> tensor<64xf32>
  return %0, %1 : tensor<64xf32>, tensor<64xf32>
}

// ----- costly work is not repeated along a broadcast
// CHECK: fusile.reason = "it would be computed 512 times over
// CHECK-NEXT: "fusile.exp"
func.func @main(%arg0: tensor<512x512xf32>, %arg1: tensor<512xf32>) -> tensor<512x512xf32> {
  %0 = "fusile.exp"(%arg1) : (tensor<512xf32>) -> tensor<512xf32>
  %1 = "fusile.broadcast"(%0) {axes = [1]} : (tensor<512xf32>) -> tensor<512x512xf32>
  %2 = "fusile.add"(%arg0, %1) : (tensor<512x512xf32>, tensor<512x512xf32>) -> tensor<512x512xf32>
  return %2 : tensor<512x512xf32>
}

// ----- a reduction does not take a contraction
// CHECK: fusile.reason = "it is read by a reduction
// CHECK-NEXT: "fusile.contract"
func.func @main(%arg0: tensor<256x256xf32>, %arg1: tensor<256x256xf32>) -> tensor<256x256xf32> {
  %0 = "fusile.contract"(%arg0, %arg1) {subscripts = "ik,kj->ij"} : (tensor<256x256xf32>, tensor<256x256xf32>) -> tensor<256x256xf32>
  %1 = "fusile.reduce"(%0) {axes = [1], combine = "maximum"} : (tensor<256x256xf32>) -> tensor<256xf32>
  %2 = "fusile.broadcast"(%1) {axes = [0]} : (tensor<256xf32>) -> tensor<256x256xf32>
  %3 = "fusile.subtract"(%0, %2) : (tensor<256x256xf32>, tensor<256x256xf32>) -> tensor<256x256xf32>
  %4 = "fusile.exp"(%3) : (tensor<256x256xf32>) -> tensor<256x256xf32>
  %5 = "fusile.reduce"(%4) {axes = [1], combine = "add"} : (tensor<256x256xf32>) -> tensor<256xf32>
  %6 = "fusile.broadcast"(%5) {axes = [0]} : (tensor<256xf32>) -> tensor<256x256xf32>
  %7 = "fusile.divide"(%4, %6) : (tensor<256x256xf32>, tensor<256x256xf32>) -> tensor<256x256xf32>
  return %7 : tensor<256x256xf32>
}

// ----- one long row is left to many threads
// CHECK: fusile.reason = "the kernel that reads it would have too few rows
func.func @main(%arg0: tensor<1048576xf32>) -> tensor<1048576xf32> {
  %0 = "fusile.reduce"(%arg0) {axes = [0], combine = "add"} : (tensor<1048576xf32>) -> tensor<f32>
  %1 = "fusile.broadcast"(%0) {axes = []} : (tensor<f32>) -> tensor<1048576xf32>
  %2 = "fusile.divide"(%arg0, %1) : (tensor<1048576xf32>, tensor<1048576xf32>) -> tensor<1048576xf32>
  return %2 : tensor<1048576xf32>
}

// ----- an update that overlaps its source is computed first
// CHECK: fusile.reason = "it reads the array that it is then written into"
// CHECK: fusile.anchor = "update"
func.func @main(%arg0: tensor<4096xf32>) -> (tensor<4096xf32> {fusile.writes = 0 : i64}) {
  %0 = "fusile.slice"(%arg0) {starts = [0], steps = [1]} : (tensor<4096xf32>) -> tensor<4094xf32>
  %1 = "fusile.slice"(%arg0) {starts = [2], steps = [1]} : (tensor<4096xf32>) -> tensor<4094xf32>
  %2 = "fusile.add"(%0, %1) : (tensor<4094xf32>, tensor<4094xf32>) -> tensor<4094xf32>
  %3 = "fusile.update_slice"(%arg0, %2) {starts = [1], steps = [1]} : (tensor<4096xf32>, tensor<4094xf32>) -> tensor<4096xf32>
  return %3 : tensor<4096xf32>
}

// ----- an update of each element from itself is not
// CHECK: call @kernel0
// CHECK-NEXT: return
// CHECK: fusile.anchor = "update"
func.func @main(%arg0: tensor<4096xf32>) -> (tensor<4096xf32> {fusile.writes = 0 : i64}) {
  %0 = "fusile.slice"(%arg0) {starts = [1], steps = [1]} : (tensor<4096xf32>) -> tensor<100xf32>
  %1 = "fusile.exp"(%0) : (tensor<100xf32>) -> tensor<100xf32>
  %2 = "fusile.update_slice"(%arg0, %1) {starts = [1], steps = [1]} : (tensor<4096xf32>, tensor<100xf32>) -> tensor<4096xf32>
  return %2 : tensor<4096xf32>
}
