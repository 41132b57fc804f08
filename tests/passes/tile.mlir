// RUN: fusile opt --target cpu:avx2 --pass fuse --pass plan-memory --pass tile

// ----- contiguous axes become one loop
// CHECK: "tile.range"{{.*}}extent = 2100 : i64{{.*}}simd = 1
// CHECK-NOT: "tile.range"
func.func @main(%arg0: tensor<7x3x100xf32>) -> tensor<7x3x100xf32> {
  %0 = "fusile.exp"(%arg0) : (tensor<7x3x100xf32>) -> tensor<7x3x100xf32>
  return %0 : tensor<7x3x100xf32>
}

// ----- a reshape leaves no division
// CHECK: func.func private
// CHECK-NOT: //
func.func @main(%arg0: tensor<64x48xf32>) -> tensor<3072xf32> {
  %0 = "fusile.transpose"(%arg0) {permutation = [1, 0]} : (tensor<64x48xf32>) -> tensor<48x64xf32>
  %1 = "fusile.reshape"(%0) : (tensor<48x64xf32>) -> tensor<3072xf32>
  %2 = "fusile.exp"(%1) : (tensor<3072xf32>) -> tensor<3072xf32>
  return %2 : tensor<3072xf32>
}

// ----- softmax computes each exponential once
// CHECK: "tile.reduce"{{.*}}combine = "maximum"
// CHECK: %[[ROW:.*]] = "tile.scratch"
// CHECK: %[[E:.*]] = "tile.exp"
// CHECK-NEXT: "tile.store"(%[[ROW]], %[[E]]
// CHECK-NOT: "tile.exp"
// CHECK: "tile.load"(%[[ROW]]
func.func @main(%arg0: tensor<512x512xf32>) -> tensor<512x512xf32> {
  %0 = "fusile.reduce"(%arg0) {axes = [1], combine = "maximum"} : (tensor<512x512xf32>) -> tensor<512xf32>
  %1 = "fusile.broadcast"(%0) {axes = [0]} : (tensor<512xf32>) -> tensor<512x512xf32>
  %2 = "fusile.subtract"(%arg0, %1) : (tensor<512x512xf32>, tensor<512x512xf32>) -> tensor<512x512xf32>
  %3 = "fusile.exp"(%2) : (tensor<512x512xf32>) -> tensor<512x512xf32>
  %4 = "fusile.reduce"(%3) {axes = [1], combine = "add"} : (tensor<512x512xf32>) -> tensor<512xf32>
  %5 = "fusile.broadcast"(%4) {axes = [0]} : (tensor<512xf32>) -> tensor<512x512xf32>
  %6 = "fusile.divide"(%3, %5) : (tensor<512x512xf32>, tensor<512x512xf32>) -> tensor<512x512xf32>
  return %6 : tensor<512x512xf32>
}

// ----- columns lie across the lanes
// CHECK: "tile.range"{{.*}}extent = 64 : i64{{.*}}simd = 1
// CHECK-NOT: "tile.reduce"
func.func @main(%arg0: tensor<20x64xf32>) -> tensor<64xf32> {
  %0 = "fusile.reduce"(%arg0) {axes = [0], combine = "add"} : (tensor<20x64xf32>) -> tensor<64xf32>
  return %0 : tensor<64xf32>
}

// ----- a transposition is in square blocks
// CHECK: "tile.load"{{.*}}tensor<8x8xf32, "i j">
func.func @main(%arg0: tensor<256x256xf32>) -> tensor<256x256xf32> {
  %0 = "fusile.transpose"(%arg0) {permutation = [1, 0]} : (tensor<256x256xf32>) -> tensor<256x256xf32>
  return %0 : tensor<256x256xf32>
}

// ----- equal kernels are one
// CHECK-COUNT-5: call @kernel0
// CHECK: func.func private @kernel0
// CHECK: "tile.dot"
// CHECK-NOT: func.func
func.func @main(%arg0: tensor<64x64xf32>, %arg1: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %0 = "fusile.contract"(%arg0, %arg1) {subscripts = "ik,kj->ij"} : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  %1 = "fusile.contract"(%0, %arg1) {subscripts = "ik,kj->ij"} : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  %2 = "fusile.contract"(%1, %arg1) {subscripts = "ik,kj->ij"} : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  %3 = "fusile.contract"(%2, %arg1) {subscripts = "ik,kj->ij"} : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  %4 = "fusile.contract"(%3, %arg1) {subscripts = "ik,kj->ij"} : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  return %4 : tensor<64x64xf32>
}

// ----- kernels that differ only in where they start are one
// CHECK-COUNT-3: call @kernel0
// CHECK: func.func private @kernel0
// CHECK-NOT: func.func
func.func @main(%arg0: tensor<8x64xf32>) -> (tensor<8x64xf32> {fusile.writes = 0 : i64}) {
  %0 = "fusile.slice"(%arg0) {starts = [0, 0], steps = [1, 1]} : (tensor<8x64xf32>) -> tensor<1x64xf32>
  %1 = "fusile.exp"(%0) : (tensor<1x64xf32>) -> tensor<1x64xf32>
  %2 = "fusile.update_slice"(%arg0, %1) {starts = [1, 0], steps = [1, 1]} : (tensor<8x64xf32>, tensor<1x64xf32>) -> tensor<8x64xf32>
  %3 = "fusile.slice"(%2) {starts = [1, 0], steps = [1, 1]} : (tensor<8x64xf32>) -> tensor<1x64xf32>
  %4 = "fusile.exp"(%3) : (tensor<1x64xf32>) -> tensor<1x64xf32>
  %5 = "fusile.update_slice"(%2, %4) {starts = [2, 0], steps = [1, 1]} : (tensor<8x64xf32>, tensor<1x64xf32>) -> tensor<8x64xf32>
  %6 = "fusile.slice"(%5) {starts = [2, 0], steps = [1, 1]} : (tensor<8x64xf32>) -> tensor<1x64xf32>
  %7 = "fusile.exp"(%6) : (tensor<1x64xf32>) -> tensor<1x64xf32>
  %8 = "fusile.update_slice"(%5, %7) {starts = [3, 0], steps = [1, 1]} : (tensor<8x64xf32>, tensor<1x64xf32>) -> tensor<8x64xf32>
  return %8 : tensor<8x64xf32>
}

// ----- the grid is symbolic
// CHECK: tile.grid = ["{{.*}}B{{.*}}"]
module attributes {fusile.symbols = {B = 1048576 : i64}} {
  func.func @main(%arg0: tensor<?xf32, ["B"]>) -> tensor<?xf32, ["B"]> {
    %0 = "fusile.exp"(%arg0) : (tensor<?xf32, ["B"]>) -> tensor<?xf32, ["B"]>
    return %0 : tensor<?xf32, ["B"]>
  }
}

// ----- a grouped product looks up its rows, and has cases for no group, a small one and a large one
// CHECK: "tile.let"{{.*}}name = "group"
// CHECK: "tile.let"{{.*}}name = "length"
// CHECK: "tile.store"
// CHECK: "tile.dot"{{.*}}streams = 1
// CHECK: "tile.dot"{{.*}}streams = 0
func.func @main(%arg0: tensor<256x64xf32>, %arg1: tensor<8x64x512xf32>, %arg2: tensor<8xi64>) -> tensor<256x512xf32> {
  %0 = "fusile.grouped_matmul"(%arg0, %arg1, %arg2) : (tensor<256x64xf32>, tensor<8x64x512xf32>, tensor<8xi64>) -> tensor<256x512xf32>
  return %0 : tensor<256x512xf32>
}
