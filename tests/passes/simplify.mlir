// RUN: fusile opt --target cpu:avx2 --pass simplify

// ----- reshapes merge
// CHECK: func.func
// CHECK: %[[FLAT:.*]] = "fusile.reshape"(%arg0) : (tensor<2x6xf32>) -> tensor<12xf32>
// CHECK-NEXT: return %[[FLAT]]
func.func @main(%arg0: tensor<2x6xf32>) -> tensor<12xf32> {
  %0 = "fusile.reshape"(%arg0) : (tensor<2x6xf32>) -> tensor<3x4xf32>
  %1 = "fusile.reshape"(%0) : (tensor<3x4xf32>) -> tensor<12xf32>
  return %1 : tensor<12xf32>
}

// ----- transposes cancel
// CHECK: return %arg0
func.func @main(%arg0: tensor<2x3x4xf32>) -> tensor<2x3x4xf32> {
  %0 = "fusile.transpose"(%arg0) {permutation = [1, 2, 0]} : (tensor<2x3x4xf32>) -> tensor<3x4x2xf32>
  %1 = "fusile.transpose"(%0) {permutation = [2, 0, 1]} : (tensor<3x4x2xf32>) -> tensor<2x3x4xf32>
  return %1 : tensor<2x3x4xf32>
}

// ----- slices compose
// CHECK: "fusile.slice"(%arg0) {starts = [7], steps = [-2]}
func.func @main(%arg0: tensor<10xf32>) -> tensor<3xf32> {
  %0 = "fusile.slice"(%arg0) {starts = [1], steps = [2]} : (tensor<10xf32>) -> tensor<4xf32>
  %1 = "fusile.slice"(%0) {starts = [3], steps = [-1]} : (tensor<4xf32>) -> tensor<3xf32>
  return %1 : tensor<3xf32>
}

// ----- times one and minus zero go
// CHECK: return %arg0
func.func @main(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "fusile.constant"() {value = 1.000000e+00 : f32} : () -> tensor<4xf32>
  %1 = "fusile.multiply"(%0, %arg0) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %2 = "fusile.constant"() {value = 0.000000e+00 : f32} : () -> tensor<4xf32>
  %3 = "fusile.subtract"(%1, %2) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %3 : tensor<4xf32>
}

// ----- plus zero stays for the sign of zero
// CHECK: "fusile.add"(%arg0
func.func @main(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "fusile.constant"() {value = 0.000000e+00 : f32} : () -> tensor<4xf32>
  %1 = "fusile.add"(%arg0, %0) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

// ----- times zero stays for NaN
// CHECK: "fusile.multiply"(%arg0
func.func @main(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "fusile.constant"() {value = 0.000000e+00 : f32} : () -> tensor<4xf32>
  %1 = "fusile.multiply"(%arg0, %0) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

// ----- only an exact reciprocal replaces a division
// CHECK: value = 2.500000e-01
// CHECK-NEXT: "fusile.multiply"
// CHECK: "fusile.divide"
func.func @main(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "fusile.constant"() {value = 4.000000e+00 : f32} : () -> tensor<4xf32>
  %1 = "fusile.divide"(%arg0, %0) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %2 = "fusile.constant"() {value = 3.000000e+00 : f32} : () -> tensor<4xf32>
  %3 = "fusile.divide"(%1, %2) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %3 : tensor<4xf32>
}

// ----- exact constants fold and math does not
// CHECK: %[[SIX:.*]] = "fusile.constant"() {value = 6.000000e+00
// CHECK-NEXT: "fusile.exp"(%[[SIX]])
func.func @main(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "fusile.constant"() {value = 2.000000e+00 : f32} : () -> tensor<4xf32>
  %1 = "fusile.constant"() {value = 3.000000e+00 : f32} : () -> tensor<4xf32>
  %2 = "fusile.multiply"(%0, %1) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %3 = "fusile.exp"(%2) : (tensor<4xf32>) -> tensor<4xf32>
  return %3 : tensor<4xf32>
}

// ----- a round trip through a wider type goes
// CHECK: return %arg0
func.func @main(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "fusile.cast"(%arg0) : (tensor<4xf32>) -> tensor<4xf64>
  %1 = "fusile.cast"(%0) : (tensor<4xf64>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

// ----- a round trip through a narrower type stays
// CHECK: "fusile.cast"(%arg0)
// CHECK-NEXT: "fusile.cast"(%0)
func.func @main(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "fusile.cast"(%arg0) : (tensor<4xf32>) -> tensor<4xf16>
  %1 = "fusile.cast"(%0) : (tensor<4xf16>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

// ----- an empty product is one
// CHECK: %[[ONE:.*]] = "fusile.constant"() {value = 1.000000e+00 : f32} : () -> tensor<3xf32>
// CHECK-NEXT: return %[[ONE]]
func.func @main(%arg0: tensor<3x0xf32>) -> tensor<3xf32> {
  %0 = "fusile.reduce"(%arg0) {axes = [1], combine = "multiply"} : (tensor<3x0xf32>) -> tensor<3xf32>
  return %0 : tensor<3xf32>
}
