// RUN: fusile opt --target cpu:avx2 --pass fuse --pass plan-memory --pass tile --pass lower

// ----- a whole number of blocks needs no mask
// CHECK: arith.addf {{.*}} : vector<16xf32>
// CHECK-NOT: masked
// CHECK-NOT: arith.addf
func.func @main(%arg0: tensor<1024xf32>) -> tensor<1024xf32> {
  %0 = "fusile.add"(%arg0, %arg0) : (tensor<1024xf32>, tensor<1024xf32>) -> tensor<1024xf32>
  return %0 : tensor<1024xf32>
}

// ----- a symbolic length ends in a masked block
// CHECK: llvm.intr.masked.load
// CHECK: llvm.intr.masked.store
module attributes {fusile.symbols = {B = 1024 : i64}} {
  func.func @main(%arg0: tensor<?xf32, ["B"]>) -> tensor<?xf32, ["B"]> {
    %0 = "fusile.add"(%arg0, %arg0) : (tensor<?xf32, ["B"]>, tensor<?xf32, ["B"]>) -> tensor<?xf32, ["B"]>
    return %0 : tensor<?xf32, ["B"]>
  }
}

// ----- a register tile fills the registers
// CHECK-COUNT-12: math.fma {{.*}} : vector<8xf32>
// CHECK-NEXT: arith.addi
// CHECK-NEXT: cf.br
func.func @main(%arg0: tensor<192x192xf32>, %arg1: tensor<192x192xf32>) -> tensor<192x192xf32> {
  %0 = "fusile.contract"(%arg0, %arg1) {subscripts = "ik,kj->ij"} : (tensor<192x192xf32>, tensor<192x192xf32>) -> tensor<192x192xf32>
  return %0 : tensor<192x192xf32>
}
