#include "halfweight/pack.h"

#include "bindings/bindings.h"
#include "checkpoint/checkpoint_writer.h"

namespace halfweight::bindings {

void bind_pack(nb::module_& module) {
  nb::class_<PackOptions>(module, "PackOptions")
      .def(nb::init<>())
      .def_rw("drop_negative_zeros", &PackOptions::drop_negative_zeros);

  nb::class_<PackReport>(module, "PackReport")
      .def_ro("matrices", &PackReport::matrices)
      .def_ro("dense_bytes", &PackReport::dense_bytes)
      .def_ro("packed_bytes", &PackReport::packed_bytes)
      .def_ro("bytes", &PackReport::bytes)
      .def_ro("seconds", &PackReport::seconds)
      .def_ro("notices", &PackReport::notices);

  module.def("pack", &pack, ReleaseGil());
  module.def("unpack", &unpack, ReleaseGil());
  module.def("copy_companions", &copy_companions, ReleaseGil());
}

}  // namespace halfweight::bindings
