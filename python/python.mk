# make python: the module that spool_torch imports. pip runs it, by way of build_hook.py.

PYTHON ?= python3
BINDING := $(call objects,$(wildcard python/binding/*.c))
$(BINDING): C_FLAGS += -isystem "$(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')"

# It leaves out modules and files, and so needs none of packaging/dependencies.
UNBOUND := $(addprefix $(BUILD)/obj/nn/,module% layers% conv% formats/% optim/% train/% attention/dsa_config%)
$(BUILD)/libspool_ops.a: $(filter-out $(UNBOUND),$(OBJECTS))
	@rm -f $@
	@$(AR) rcs $@ $^

$(BUILD)/_spool_torch.abi3.so: $(BINDING) $(BUILD)/libspool_ops.a python/binding/exports.map
	@$(CC) $(if $(DLPACK_HEADER),-idirafter $(DLPACK_HOME)/include) -include dlpack/dlpack.h -fsyntax-only -x c /dev/null || \
	    { echo "spool_torch needs include/dlpack/dlpack.h in DLPACK_HOME=DIR. pip install . fetches it." >&2; false; }
	$(CC) -shared -s $(LDFLAGS) -Wl,-z,nodelete,--version-script,python/binding/exports.map $(filter %.o %.a,$^) \
	    -fopenmp -lm -ldl -Wl,--as-needed $(BACKEND_LIBS) $(WGPU_LIBS) $(WGPU_PATH) -o $@

python: $(BUILD)/_spool_torch.abi3.so

.PHONY: python
