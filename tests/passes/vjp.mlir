// RUN: fusile opt --target cpu:avx2 --pass vjp

// ----- a contraction has two transposes
// CHECK: func.func @main(%arg0: tensor<2x3xf32>, %arg1: tensor<3x4xf32>, %arg2: tensor<2x4xf32>)
// CHECK-NEXT: %0 = "fusile.contract"(%arg0, %arg1)
// CHECK-NEXT: %1 = "fusile.contract"(%arg0, %arg2) {subscripts = "ik,ij->kj"}
// CHECK-NEXT: %2 = "fusile.contract"(%arg2, %arg1) {subscripts = "ij,kj->ik"}
// CHECK-NEXT: return %0, %2, %1
func.func @main(%arg0: tensor<2x3xf32>, %arg1: tensor<3x4xf32>) -> tensor<2x4xf32> {
  %0 = "fusile.contract"(%arg0, %arg1) {subscripts = "ik,kj->ij"} : (tensor<2x3xf32>, tensor<3x4xf32>) -> tensor<2x4xf32>
  return %0 : tensor<2x4xf32>
}

// ----- a gather adds into the cotangent that its table has already
// CHECK: %1 = "fusile.scatter"(%arg2, %arg3, %arg1) {axes = [0], combine = "add"}
// CHECK-NEXT: return %arg0, %0, %1
func.func @main(%arg0: tensor<9xf32>, %arg1: tensor<2xi64>) -> (tensor<9xf32>, tensor<2xf32>) {
  %0 = "fusile.gather"(%arg0, %arg1) {axes = [0]} : (tensor<9xf32>, tensor<2xi64>) -> tensor<2xf32>
  return %arg0, %0 : tensor<9xf32>, tensor<2xf32>
}

// ----- a checkpoint is computed again from values that equal no others
// CHECK: call @
// CHECK-NEXT: %[[X:.*]] = "fusile.again"(%arg0)
// CHECK-NEXT: %[[Y:.*]] = "fusile.exp"(%[[X]])
// CHECK-NEXT: "fusile.scale"(%arg1, %[[Y]])
func.func @main(%arg0: tensor<3xf32>) -> tensor<3xf32> {
  %0 = call @inner(%arg0) {fusile.checkpoint = 1 : i64} : (tensor<3xf32>) -> tensor<3xf32>
  return %0 : tensor<3xf32>
}
func.func private @inner(%arg0: tensor<3xf32>) -> tensor<3xf32> {
  %0 = "fusile.exp"(%arg0) : (tensor<3xf32>) -> tensor<3xf32>
  return %0 : tensor<3xf32>
}
