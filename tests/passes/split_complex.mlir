// RUN: fusile opt --target cpu:avx2 --pass split-complex

// ----- what is computed is a pair, which is interleaved only as a result
// CHECK: func.func @main(%arg0: tensor<4x2xf32>) -> tensor<4x2xf32>
// CHECK: "fusile.negative"(%{{.*}}) : (tensor<4xf32>) -> tensor<4xf32>
// CHECK-NEXT: "fusile.negative"(%{{.*}}) : (tensor<4xf32>) -> tensor<4xf32>
// CHECK: %[[BOTH:.*]] = "fusile.where"
// CHECK-NEXT: return %[[BOTH]]
func.func @main(%z: tensor<4xcomplex<f32>>) -> tensor<4xcomplex<f32>> {
  %w = "fusile.negative"(%z) : (tensor<4xcomplex<f32>>) -> tensor<4xcomplex<f32>>
  return %w : tensor<4xcomplex<f32>>
}

// ----- an array in memory stays interleaved through reindexing and updates
// CHECK: func.func @main(%arg0: tensor<8x2xf64>) -> tensor<8x2xf64>
// CHECK-NEXT: %[[PART:.*]] = "fusile.slice"(%arg0) {starts = [0, 0], steps = [2, 1]}
// CHECK-NEXT: "fusile.update_slice"(%arg0, %[[PART]]) {starts = [4, 0], steps = [1, 1]}
func.func @main(%z: tensor<8xcomplex<f64>>) -> tensor<8xcomplex<f64>> {
  %part = "fusile.slice"(%z) {starts = [0], steps = [2]} : (tensor<8xcomplex<f64>>) -> tensor<2xcomplex<f64>>
  %w = "fusile.update_slice"(%z, %part) {starts = [4], steps = [1]}
      : (tensor<8xcomplex<f64>>, tensor<2xcomplex<f64>>) -> tensor<8xcomplex<f64>>
  return %w : tensor<8xcomplex<f64>>
}
