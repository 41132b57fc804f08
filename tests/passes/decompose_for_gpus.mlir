// RUN: fusile opt --target cuda:sm_90 --pass decompose

// ----- long columns are split into bands of rows
// CHECK: (tensor<256x256x64xf32>) -> tensor<256x64xf32>
// CHECK-NEXT: (tensor<256x64xf32>) -> tensor<64xf32>
func.func @main(%arg0: tensor<65536x64xf32>) -> tensor<64xf32> {
  %0 = "fusile.reduce"(%arg0) {axes = [0], combine = "add"} : (tensor<65536x64xf32>) -> tensor<64xf32>
  return %0 : tensor<64xf32>
}

// ----- enough rows are not split, however long
// CHECK: "fusile.reduce"(%arg0)
// CHECK-NEXT: return
func.func @main(%arg0: tensor<512x1048576xf32>) -> tensor<512xf32> {
  %0 = "fusile.reduce"(%arg0) {axes = [1], combine = "add"} : (tensor<512x1048576xf32>) -> tensor<512xf32>
  return %0 : tensor<512xf32>
}

// ----- a contraction of halves stays one
// CHECK-NOT: f32
// CHECK: "fusile.contract"(%arg0, %arg0)
func.func @main(%arg0: tensor<64x64xf16>) -> tensor<64x64xf16> {
  %0 = "fusile.contract"(%arg0, %arg0) {subscripts = "ik,kj->ij"} : (tensor<64x64xf16>, tensor<64x64xf16>) -> tensor<64x64xf16>
  return %0 : tensor<64x64xf16>
}

// ----- a scatter finds the last index of each place
// CHECK: %[[TABLE:.*]] = "fusile.empty"
// CHECK-NEXT: %[[ANY:.*]] = "fusile.scatter"(%[[TABLE]]{{.*}}combine = "any"
// CHECK-NEXT: %[[LAST:.*]] = "fusile.scatter"(%[[ANY]]{{.*}}combine = "maximum"
// CHECK-NEXT: "fusile.gather"(%[[LAST]], %arg2)
// CHECK: "fusile.scatter"(%arg0{{.*}}combine = "any"
func.func @main(%arg0: tensor<9xf32>, %arg1: tensor<99xf32>, %arg2: tensor<99xi64>) -> tensor<9xf32> {
  %0 = "fusile.scatter"(%arg0, %arg1, %arg2) {axes = [0], combine = "replace"} : (tensor<9xf32>, tensor<99xf32>, tensor<99xi64>) -> tensor<9xf32>
  return %0 : tensor<9xf32>
}
