// RUN: fusile opt --target cpu:avx2 --pass decompose

// ----- a long sum is split
// CHECK: (tensor<64x16384xf32>) -> tensor<64xf32>
// CHECK-NEXT: (tensor<64xf32>) -> tensor<f32>
func.func @main(%arg0: tensor<1048576xf32>) -> tensor<f32> {
  %0 = "fusile.reduce"(%arg0) {axes = [0], combine = "add"} : (tensor<1048576xf32>) -> tensor<f32>
  return %0 : tensor<f32>
}

// ----- a symbolic sum is split with a remainder
// CHECK: tensor<?x16384xf32, ["(B//16384)"]>
// CHECK: "fusile.slice"(%arg0) {starts = ["16384*(B//16384)"]
// CHECK: "fusile.add"
module attributes {fusile.symbols = {B = 1048576 : i64}} {
  func.func @main(%arg0: tensor<?xf32, ["B"]>) -> tensor<f32> {
    %0 = "fusile.reduce"(%arg0) {axes = [0], combine = "add"} : (tensor<?xf32, ["B"]>) -> tensor<f32>
    return %0 : tensor<f32>
  }
}

// ----- many rows are not split
// CHECK: func.func
// CHECK-NEXT: "fusile.reduce"(%arg0)
// CHECK-NEXT: return
func.func @main(%arg0: tensor<1024x1024xf32>) -> tensor<1024xf32> {
  %0 = "fusile.reduce"(%arg0) {axes = [1], combine = "add"} : (tensor<1024x1024xf32>) -> tensor<1024xf32>
  return %0 : tensor<1024xf32>
}

// ----- columns are summed in bands
// CHECK: (tensor<256x8x2048xf32>) -> tensor<256x2048xf32>
func.func @main(%arg0: tensor<2048x2048xf32>) -> tensor<2048xf32> {
  %0 = "fusile.reduce"(%arg0) {axes = [0], combine = "add"} : (tensor<2048x2048xf32>) -> tensor<2048xf32>
  return %0 : tensor<2048xf32>
}

// ----- matrix times vector is a sum of products
// CHECK-NOT: contract
// CHECK: "fusile.multiply"
// CHECK-NEXT: "fusile.reduce"
func.func @main(%arg0: tensor<64x64xf32>, %arg1: tensor<64xf32>) -> tensor<64xf32> {
  %0 = "fusile.contract"(%arg0, %arg1) {subscripts = "ik,k->i"} : (tensor<64x64xf32>, tensor<64xf32>) -> tensor<64xf32>
  return %0 : tensor<64xf32>
}

// ----- half precision accumulates in float32
// CHECK: "fusile.reduce"(%0) {{.*}} (tensor<100xf32>) -> tensor<f32>
// CHECK-NEXT: (tensor<f32>) -> tensor<f16>
func.func @main(%arg0: tensor<100xf16>) -> tensor<f16> {
  %0 = "fusile.reduce"(%arg0) {axes = [0], combine = "add"} : (tensor<100xf16>) -> tensor<f16>
  return %0 : tensor<f16>
}

// ----- work on a transposed array follows its memory
// CHECK: %[[E:.*]] = "fusile.exp"(%arg0)
// CHECK: "fusile.reduce"(%[[E]]) {axes = [1]
func.func @main(%arg0: tensor<8x32xf32>) -> tensor<8xf32> {
  %0 = "fusile.transpose"(%arg0) {permutation = [1, 0]} : (tensor<8x32xf32>) -> tensor<32x8xf32>
  %1 = "fusile.exp"(%0) : (tensor<32x8xf32>) -> tensor<32x8xf32>
  %2 = "fusile.reduce"(%1) {axes = [0], combine = "add"} : (tensor<32x8xf32>) -> tensor<8xf32>
  return %2 : tensor<8xf32>
}

// ----- a long argmax searches one chunk
// CHECK: "fusile.reduce"{{.*}}(tensor<64x16384xf32>)
// CHECK: "fusile.gather"{{.*}} -> tensor<16384xf32>
// CHECK-NEXT: "fusile.argreduce"
func.func @main(%arg0: tensor<1048576xf32>) -> tensor<i64> {
  %0 = "fusile.argreduce"(%arg0) {axis = 0 : i64, combine = "maximum"} : (tensor<1048576xf32>) -> tensor<i64>
  return %0 : tensor<i64>
}

// ----- many parts are written one by one
// CHECK: "fusile.empty"
// CHECK-COUNT-4: "fusile.update_slice"
// CHECK-NEXT: "fusile.update_slice"{{.*}}starts = [4000]
func.func @main(%arg0: tensor<1000xf32>, %arg1: tensor<1000xf32>, %arg2: tensor<1000xf32>, %arg3: tensor<1000xf32>, %arg4: tensor<1000xf32>) -> tensor<5000xf32> {
  %0 = "fusile.concatenate"(%arg0, %arg1) {axis = 0 : i64} : (tensor<1000xf32>, tensor<1000xf32>) -> tensor<2000xf32>
  %1 = "fusile.concatenate"(%0, %arg2) {axis = 0 : i64} : (tensor<2000xf32>, tensor<1000xf32>) -> tensor<3000xf32>
  %2 = "fusile.concatenate"(%1, %arg3) {axis = 0 : i64} : (tensor<3000xf32>, tensor<1000xf32>) -> tensor<4000xf32>
  %3 = "fusile.concatenate"(%2, %arg4) {axis = 0 : i64} : (tensor<4000xf32>, tensor<1000xf32>) -> tensor<5000xf32>
  return %3 : tensor<5000xf32>
}

// ----- a column that many rows are multiplied by is copied first
// CHECK: %[[COLUMN:.*]] = "fusile.stored"
// CHECK-NEXT: "fusile.broadcast"(%[[COLUMN]])
func.func @main(%arg0: tensor<512x1024xf32>, %arg1: tensor<1024x4xf32>) -> tensor<512x1024xf32> {
  %0 = "fusile.slice"(%arg1) {starts = [0, 1], steps = [1, 1]} : (tensor<1024x4xf32>) -> tensor<1024x1xf32>
  %1 = "fusile.reshape"(%0) : (tensor<1024x1xf32>) -> tensor<1024xf32>
  %2 = "fusile.broadcast"(%1) {axes = [1]} : (tensor<1024xf32>) -> tensor<512x1024xf32>
  %3 = "fusile.multiply"(%arg0, %2) : (tensor<512x1024xf32>, tensor<512x1024xf32>) -> tensor<512x1024xf32>
  return %3 : tensor<512x1024xf32>
}

// ----- a row is not
// CHECK-NOT: stored
// CHECK: return
func.func @main(%arg0: tensor<512x1024xf32>, %arg1: tensor<4x1024xf32>) -> tensor<512x1024xf32> {
  %0 = "fusile.slice"(%arg1) {starts = [1, 0], steps = [1, 1]} : (tensor<4x1024xf32>) -> tensor<1x1024xf32>
  %1 = "fusile.reshape"(%0) : (tensor<1x1024xf32>) -> tensor<1024xf32>
  %2 = "fusile.broadcast"(%1) {axes = [1]} : (tensor<1024xf32>) -> tensor<512x1024xf32>
  %3 = "fusile.multiply"(%arg0, %2) : (tensor<512x1024xf32>, tensor<512x1024xf32>) -> tensor<512x1024xf32>
  return %3 : tensor<512x1024xf32>
}
