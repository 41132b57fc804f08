// RUN: fusile opt --target cpu:avx2 --pass cse

// ----- equal ops merge
// CHECK: %0 = "fusile.exp"(%arg0)
// CHECK-NEXT: "fusile.add"(%0, %0)
func.func @main(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "fusile.exp"(%arg0) : (tensor<4xf32>) -> tensor<4xf32>
  %1 = "fusile.exp"(%arg0) : (tensor<4xf32>) -> tensor<4xf32>
  %2 = "fusile.add"(%0, %1) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %2 : tensor<4xf32>
}

// ----- the two zeros differ
// CHECK: value = 0.0
// CHECK-NEXT: value = -0.0
// CHECK-NEXT: return %0, %1
func.func @main(%arg0: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %0 = "fusile.constant"() {value = 0.000000e+00 : f32} : () -> tensor<4xf32>
  %1 = "fusile.constant"() {value = -0.000000e+00 : f32} : () -> tensor<4xf32>
  return %0, %1 : tensor<4xf32>, tensor<4xf32>
}
