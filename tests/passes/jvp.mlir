// RUN: fusile opt --target cpu:avx2 --pass jvp

// ----- a tangent is scaled by the slope, and a constant has none
// CHECK: func.func @main(%arg0: tensor<3xf32>, %arg1: tensor<3xf32>)
// CHECK: %[[OUT:.*]] = "fusile.exp"(%arg0)
// CHECK-NEXT: %[[TANGENT:.*]] = "fusile.scale"(%arg1, %[[OUT]])
// CHECK-NOT: fusile.scale
// CHECK: %[[SUM:.*]] = "fusile.add"(%[[OUT]],
// CHECK-NEXT: return %[[SUM]], %[[TANGENT]]
func.func @main(%arg0: tensor<3xf32>) -> tensor<3xf32> {
  %0 = "fusile.constant"() {value = 2.0 : f32} : () -> tensor<3xf32>
  %1 = "fusile.exp"(%arg0) : (tensor<3xf32>) -> tensor<3xf32>
  %2 = "fusile.add"(%1, %0) : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xf32>
  return %2 : tensor<3xf32>
}

// ----- a linear op is its own derivative, and an index has no tangent
// CHECK: func.func @main(%arg0: tensor<9xf32>, %arg1: tensor<2xi64>, %arg2: tensor<9xf32>)
// CHECK-NEXT: %0 = "fusile.gather"(%arg0, %arg1)
// CHECK-NEXT: %1 = "fusile.gather"(%arg2, %arg1)
// CHECK-NEXT: return %0, %1
func.func @main(%arg0: tensor<9xf32>, %arg1: tensor<2xi64>) -> tensor<2xf32> {
  %0 = "fusile.gather"(%arg0, %arg1) {axes = [0]} : (tensor<9xf32>, tensor<2xi64>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}

// ----- what leads only to a flat op is left alone
// CHECK-NOT: fusile.cos
// CHECK: %[[ZERO:.*]] = "fusile.constant"() {value = 0.0
// CHECK-NEXT: return %1, %[[ZERO]]
func.func @main(%arg0: tensor<3xf32>) -> tensor<3xf32> {
  %0 = "fusile.sin"(%arg0) : (tensor<3xf32>) -> tensor<3xf32>
  %1 = "fusile.floor"(%0) : (tensor<3xf32>) -> tensor<3xf32>
  return %1 : tensor<3xf32>
}
