// RUN: fusile opt --target cpu:avx2 --pass batch

// ----- vector-matrix products become one matrix product, and what is shared stays small
// CHECK: func.func @main(%arg0: tensor<?x3xf32, ["B"]>, %arg1: tensor<3x4xf32>)
// CHECK-NEXT: %0 = "fusile.exp"(%arg1) : (tensor<3x4xf32>)
// CHECK-NEXT: %1 = "fusile.contract"(%arg0, %0) {subscripts = "ak,kj->aj"}
// CHECK-NEXT: return %1
func.func @main(%arg0: tensor<3xf32> {fusile.batch_axis = 0 : i64}, %arg1: tensor<3x4xf32>) -> tensor<4xf32> {
  %0 = "fusile.exp"(%arg1) : (tensor<3x4xf32>) -> tensor<3x4xf32>
  %1 = "fusile.contract"(%arg0, %0) {subscripts = "k,kj->j"} : (tensor<3xf32>, tensor<3x4xf32>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

// ----- two batched operands share a label
// CHECK: "fusile.contract"(%arg0, %arg1) {subscripts = "ak,akj->aj"}
func.func @main(%arg0: tensor<3xf32>, %arg1: tensor<3x4xf32>) -> tensor<4xf32> {
  %0 = "fusile.contract"(%arg0, %arg1) {subscripts = "k,kj->j"} : (tensor<3xf32>, tensor<3x4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// ----- a shared table is not repeated
// CHECK: func.func
// CHECK-NEXT: %0 = "fusile.transpose"(%arg1)
// CHECK-NEXT: %1 = "fusile.gather"(%arg0, %0) {{.*}} -> tensor<?x2xf32, ["B"]>
// CHECK-NEXT: return %1
func.func @main(%arg0: tensor<9xf32>, %arg1: tensor<2xi64> {fusile.batch_axis = 1 : i64}) -> tensor<2xf32> {
  %0 = "fusile.gather"(%arg0, %arg1) {axes = [0]} : (tensor<9xf32>, tensor<2xi64>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}

// ----- members that disagree run both branches, and select
// CHECK-NOT: scf.if
// CHECK: %[[THEN:.*]] = "fusile.exp"(%arg1) : (tensor<3xf64>)
// CHECK: %[[TAKEN:.*]] = "fusile.broadcast"(%arg0)
// CHECK-NEXT: %[[X:.*]] = "fusile.broadcast"(%[[THEN]])
// CHECK-NEXT: %[[Y:.*]] = "fusile.broadcast"(%arg1)
// CHECK-NEXT: "fusile.where"(%[[TAKEN]], %[[X]], %[[Y]])
// CHECK-NOT: func.func
func.func @main(%arg0: tensor<i1> {fusile.batch_axis = 0 : i64}, %arg1: tensor<3xf64>) -> tensor<3xf64> {
  %0 = "fusile.truth"(%arg0) : (tensor<i1>) -> i1
  %1 = scf.if %0 -> (tensor<3xf64>) {
    %2 = func.call @then0(%arg1) : (tensor<3xf64>) -> tensor<3xf64>
    scf.yield %2 : tensor<3xf64>
  } else {
    %2 = func.call @otherwise0(%arg1) : (tensor<3xf64>) -> tensor<3xf64>
    scf.yield %2 : tensor<3xf64>
  }
  return %1 : tensor<3xf64>
}
func.func private @then0(%arg0: tensor<3xf64>) -> tensor<3xf64> {
  %0 = "fusile.exp"(%arg0) : (tensor<3xf64>) -> tensor<3xf64>
  return %0 : tensor<3xf64>
}
func.func private @otherwise0(%arg0: tensor<3xf64>) -> tensor<3xf64> {
  return %arg0 : tensor<3xf64>
}

// ----- the batch reaches one carry through another, and never the third
// CHECK: scf.for {{.*}} -> (tensor<?xf64, ["B"]>, tensor<?xf64, ["B"]>, tensor<f64>)
// CHECK-NOT: scf.for
func.func @main(%arg0: tensor<f64>, %arg1: tensor<f64> {fusile.batch_axis = 0 : i64}) -> (tensor<f64>, tensor<f64>, tensor<f64>) {
  %0 = "fusile.count"() {value = 0 : i64} : () -> index
  %1 = "fusile.count"() {value = 5 : i64} : () -> index
  %2 = "fusile.count"() {value = 1 : i64} : () -> index
  %3:3 = scf.for %arg2 = %0 to %1 step %2 iter_args(%arg3 = %arg0, %arg4 = %arg0, %arg5 = %arg0) -> (tensor<f64>, tensor<f64>, tensor<f64>) {
    %4:3 = func.call @body0(%arg3, %arg4, %arg5, %arg1) : (tensor<f64>, tensor<f64>, tensor<f64>, tensor<f64>) -> (tensor<f64>, tensor<f64>, tensor<f64>)
    scf.yield %4#0, %4#1, %4#2 : tensor<f64>, tensor<f64>, tensor<f64>
  }
  return %3#0, %3#1, %3#2 : tensor<f64>, tensor<f64>, tensor<f64>
}
func.func private @body0(%arg0: tensor<f64>, %arg1: tensor<f64>, %arg2: tensor<f64>, %arg3: tensor<f64>) -> (tensor<f64>, tensor<f64>, tensor<f64>) {
  %0 = "fusile.add"(%arg1, %arg3) : (tensor<f64>, tensor<f64>) -> tensor<f64>
  %1 = "fusile.exp"(%arg2) : (tensor<f64>) -> tensor<f64>
  return %arg1, %0, %1 : tensor<f64>, tensor<f64>, tensor<f64>
}
