cmake_minimum_required(VERSION 3.24)
project(generate LANGUAGES CXX)

find_package(halfweight REQUIRED)
add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE halfweight::halfweight)
