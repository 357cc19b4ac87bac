halfweight_layer(eval SOURCES compare.cpp divergence_sums.cpp eval.cpp predictor.cpp scoring_model.cpp windows.cpp USES engine PRIVATE Eigen3::Eigen)
set_source_files_properties(divergence_sums.cpp PROPERTIES COMPILE_DEFINITIONS "EIGEN_DONT_PARALLELIZE;EIGEN_MPL2_ONLY")
