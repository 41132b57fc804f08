// RUN: fusile opt --target cpu:avx2 --pass chain-attention

// ----- the rows are divided after the product with the values, in one function
// CHECK-LABEL: func.func @main
// CHECK: call @chain0
// CHECK: func.func private @chain0
// CHECK: "fusile.contract"
// CHECK: combine = "maximum"
// CHECK: "fusile.exp"
// CHECK: "fusile.contract"
// CHECK: "fusile.divide"
func.func @main(%q: tensor<64x8xf32>, %k: tensor<96x8xf32>, %v: tensor<96x4xf32>) -> tensor<64x4xf32> {
  %s = "fusile.contract"(%q, %k) {subscripts = "id,jd->ij"} : (tensor<64x8xf32>, tensor<96x8xf32>) -> tensor<64x96xf32>
  %e = "fusile.exp"(%s) : (tensor<64x96xf32>) -> tensor<64x96xf32>
  %l = "fusile.reduce"(%e) {axes = [1], combine = "add"} : (tensor<64x96xf32>) -> tensor<64xf32>
  %b = "fusile.broadcast"(%l) {axes = [0]} : (tensor<64xf32>) -> tensor<64x96xf32>
  %p = "fusile.divide"(%e, %b) : (tensor<64x96xf32>, tensor<64x96xf32>) -> tensor<64x96xf32>
  %o = "fusile.contract"(%p, %v) {subscripts = "ij,je->ie"} : (tensor<64x96xf32>, tensor<96x4xf32>) -> tensor<64x4xf32>
  return %o : tensor<64x4xf32>
}

// ----- weights that are a result are stored anyway
// CHECK-LABEL: func.func @main
// CHECK-NOT: call
func.func @main(%q: tensor<64x8xf32>, %k: tensor<96x8xf32>, %v: tensor<96x4xf32>) -> (tensor<64x4xf32>, tensor<64x96xf32>) {
  %s = "fusile.contract"(%q, %k) {subscripts = "id,jd->ij"} : (tensor<64x8xf32>, tensor<96x8xf32>) -> tensor<64x96xf32>
  %e = "fusile.exp"(%s) : (tensor<64x96xf32>) -> tensor<64x96xf32>
  %o = "fusile.contract"(%e, %v) {subscripts = "ij,je->ie"} : (tensor<64x96xf32>, tensor<96x4xf32>) -> tensor<64x4xf32>
  return %o, %e : tensor<64x4xf32>, tensor<64x96xf32>
}
