# make python: the module that spool_torch imports. pip runs it, by way of build_hook.py.

PYTHON ?= python3
BINDING := $(call objects,$(wildcard python/binding/*.c))
$(BINDING): C_FLAGS += -isystem "$(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')"

# It takes the ops and no modules or files, so it needs none of packaging/dependencies.
ATTENTION_OPS := $(addprefix nn/attention/,dense dsa external heads reference selector selector_loss sparse visibility)
BOUND := $(filter-out $(BUILD)/obj/nn/% $(BUILD)/obj/kernels/collectives/%,$(OBJECTS)) \
         $(call objects,$(addsuffix .c,$(ATTENTION_OPS) nn/checks nn/grid/grid nn/grid/plan))
$(BUILD)/_spool_torch.abi3.so: $(BINDING) $(BOUND) python/binding/exports.map
	$(CC) -shared -s $(LDFLAGS) -Wl,-z,nodelete,--version-script,python/binding/exports.map $(filter %.o,$^) \
	    -fopenmp -lm -ldl -Wl,--as-needed $(BACKEND_LIBS) -o $@

python: $(BUILD)/_spool_torch.abi3.so

.PHONY: python
