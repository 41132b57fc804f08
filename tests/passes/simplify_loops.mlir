// RUN: fusile opt --target cpu:avx2 --pass simplify

// ----- a loop loses its unused carry and what does not change
// CHECK-LABEL: func.func @main
// CHECK: %[[E:.*]] = "fusile.exp"(%arg1)
// CHECK: scf.for {{.*}} iter_args(%[[X:.*]] = %arg0) -> (tensor<8xf32>)
// CHECK-NEXT: call @loop0(%[[X]], %[[E]])
// CHECK-LABEL: func.func private @loop0
// CHECK-NEXT: "fusile.multiply"(%arg0, %arg1)
// CHECK-NEXT: return
func.func @main(%x: tensor<8xf32>, %w: tensor<8xf32>) -> tensor<8xf32> {
  %0 = "fusile.count"() {value = 0} : () -> index
  %n = "fusile.count"() {value = 100} : () -> index
  %1 = "fusile.count"() {value = 1} : () -> index
  %r:2 = scf.for %i = %0 to %n step %1 iter_args(%a = %x, %b = %x) -> (tensor<8xf32>, tensor<8xf32>) {
    %next:2 = func.call @turn(%a, %b, %w) : (tensor<8xf32>, tensor<8xf32>, tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>)
    scf.yield %next#0, %next#1 : tensor<8xf32>, tensor<8xf32>
  }
  return %r#0 : tensor<8xf32>
}
func.func private @turn(%a: tensor<8xf32>, %b: tensor<8xf32>, %w: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %e = "fusile.exp"(%w) : (tensor<8xf32>) -> tensor<8xf32>
  %p = "fusile.multiply"(%a, %e) : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  %s = "fusile.add"(%a, %b) : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  return %p, %s : tensor<8xf32>, tensor<8xf32>
}

// ----- a branch keeps its work to itself
// CHECK-LABEL: func.func @main
// CHECK-NOT: fusile.exp
// CHECK: scf.if
// CHECK-LABEL: func.func private @branch0
// CHECK-NEXT: "fusile.exp"
func.func @main(%p: tensor<i1>, %x: tensor<8xf32>) -> tensor<8xf32> {
  %t = "fusile.truth"(%p) : (tensor<i1>) -> i1
  %r = scf.if %t -> tensor<8xf32> {
    %y = func.call @grow(%x) : (tensor<8xf32>) -> tensor<8xf32>
    scf.yield %y : tensor<8xf32>
  } else {
    %y = func.call @keep(%x) : (tensor<8xf32>) -> tensor<8xf32>
    scf.yield %y : tensor<8xf32>
  }
  return %r : tensor<8xf32>
}
func.func private @grow(%x: tensor<8xf32>) -> tensor<8xf32> {
  %e = "fusile.exp"(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %e : tensor<8xf32>
}
func.func private @keep(%x: tensor<8xf32>) -> tensor<8xf32> {
  return %x : tensor<8xf32>
}
