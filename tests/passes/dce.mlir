// RUN: fusile opt --target cpu:avx2 --pass dce

// ----- unused ops go
// CHECK: func.func
// CHECK-NEXT: "fusile.sin"
// CHECK-NEXT: return
func.func @main(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "fusile.exp"(%arg0) : (tensor<4xf32>) -> tensor<4xf32>
  %1 = "fusile.log"(%0) : (tensor<4xf32>) -> tensor<4xf32>
  %2 = "fusile.sin"(%arg0) : (tensor<4xf32>) -> tensor<4xf32>
  return %2 : tensor<4xf32>
}

// ----- a check stays
// CHECK: "fusile.invert"
// CHECK-NEXT: "fusile.check"
func.func @main(%arg0: tensor<i1>, %arg1: tensor<i64>) -> tensor<i1> {
  %0 = "fusile.invert"(%arg0) : (tensor<i1>) -> tensor<i1>
  "fusile.check"(%0, %arg1) {number = 0 : i64} : (tensor<i1>, tensor<i64>) -> ()
  return %arg0 : tensor<i1>
}
