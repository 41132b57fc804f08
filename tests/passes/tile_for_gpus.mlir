// RUN: fusile opt --target rocm:gfx942 --pass fuse --pass plan-memory --pass tile

// ----- the grid follows the config
// CHECK: tile.configs = [{BLOCK_I = 2048 : i64, num_stages = 1 : i64, num_warps = 4 : i64}, {
// CHECK-SAME: tile.grid = ["(4194303//BLOCK_I) + 1"]
// CHECK: value = "BLOCK_I*p"
// CHECK-NOT: scf.for
func.func @main(%arg0: tensor<4194304xf32>) -> tensor<4194304xf32> {
  %0 = "fusile.exp"(%arg0) : (tensor<4194304xf32>) -> tensor<4194304xf32>
  return %0 : tensor<4194304xf32>
}

// ----- halves are multiplied as they are, and summed in float32
// CHECK: tile.group = 8
// CHECK: "tile.dot"{{.*}}xf16, {{.*}}xf16, {{.*}}xf32, {{.*}} -> tensor<{{.*}}xf32
// CHECK: "tile.cast"
// CHECK-NEXT: "tile.store"
func.func @main(%arg0: tensor<2048x2048xf16>) -> tensor<2048x2048xf16> {
  %0 = "fusile.contract"(%arg0, %arg0) {subscripts = "ik,kj->ij"} : (tensor<2048x2048xf16>, tensor<2048x2048xf16>) -> tensor<2048x2048xf16>
  return %0 : tensor<2048x2048xf16>
}

// ----- a short row is one scan
// CHECK-NOT: scf.for
// CHECK: "tile.scan"{{.*}}combine = "add"
func.func @main(%arg0: tensor<900x100xf32>) -> tensor<900x100xf32> {
  %0 = "fusile.cumulate"(%arg0) {axis = 1 : i64, combine = "add"} : (tensor<900x100xf32>) -> tensor<900x100xf32>
  return %0 : tensor<900x100xf32>
}

// ----- a scatter that adds is atomic
// CHECK: "tile.program_id"
// CHECK: "tile.atomic"{{.*}}combine = "add"
func.func @main(%arg0: tensor<9xf32>, %arg1: tensor<9999xf32>, %arg2: tensor<9999xi64>) -> tensor<9xf32> {
  %0 = "fusile.scatter"(%arg0, %arg1, %arg2) {axes = [0], combine = "add"} : (tensor<9xf32>, tensor<9999xf32>, tensor<9999xi64>) -> tensor<9xf32>
  return %0 : tensor<9xf32>
}
