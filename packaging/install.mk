# make install, uninstall and dist.

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
absolute = $(if $(filter /%,$(firstword $(1))),,$(CURDIR)/)$(1)
libdir = $(call absolute,$(LIBDIR))
includedir = $(call absolute,$(INCLUDEDIR))

SHARED_FILE := libspool.so.$(SOVERSION)$(suffix $(basename $(VERSION)))$(suffix $(VERSION))
PRIVATE_LIBS := $(if $(OWN_JANSSON),-lspool_jansson,$(JANSSON_LIBS)) -fopenmp -lm -ldl $(BACKEND_LIBS) \
                $(if $(OWN_WGPU),-lspool_wgpu,$(WGPU_LIBS) $(WGPU_PATH))
# Outside /usr the loader may not find the library by itself.
RUN_PATH := -Wl,-rpath,$${libdir}

# fill_in TEMPLATE, FOLDER: pkg-config wants the spaces in a path escaped.
escaped = $(shell echo '$(1)' | sed 's/ /\\\\ /g')
fill_in = sed -e 's|@VERSION@|$(VERSION)|; s|@SHARED_FILE@|$(SHARED_FILE)|; s|@PRIVATE_LIBS@|$(strip $(PRIVATE_LIBS))|' \
              -e 's|@LIBDIR@|$(call escaped,$(libdir))|; s|@INCLUDEDIR@|$(call escaped,$(includedir))|' \
              -e 's|@RUN_PATH@|$(if $(filter /usr/lib%,$(libdir)),,$(RUN_PATH))|' \
              -e 's|@LIBZIP_PATH@|$(if $(OWN_LIBZIP),$(RUN_PATH)/spool)|' \
              -e 's|@HEADERS_FROM_LIBDIR@|$(shell realpath -ms --relative-to="$(libdir)" "$(includedir)")|' \
              packaging/$(1).in | install -D -m 644 /dev/stdin "$(DESTDIR)$(libdir)/$(2)/$(1)"

install: $(BUILD)/libspool.a $(BUILD)/libspool.so $(HEADERS)
	install -D -m 644 -t "$(DESTDIR)$(includedir)" $(HEADERS)
	install -D -m 644 -t "$(DESTDIR)$(libdir)" $(BUILD)/libspool.a
ifneq ($(OWN_JANSSON),)
	install -m 644 $(OWN_JANSSON).a "$(DESTDIR)$(libdir)/libspool_jansson.a"
	install -D -t "$(DESTDIR)$(libdir)/spool" $(OWN_JANSSON).so.4
endif
ifneq ($(OWN_LIBZIP),)
	install -D -t "$(DESTDIR)$(libdir)/spool" $(OWN_LIBZIP)
endif
ifneq ($(OWN_WGPU),)
	install -t "$(DESTDIR)$(libdir)" $(OWN_WGPU)
endif
	install -m 755 $(BUILD)/libspool.so "$(DESTDIR)$(libdir)/$(SHARED_FILE)"
	ln -sf $(SHARED_FILE) "$(DESTDIR)$(libdir)/libspool.so.$(SOVERSION)"
	ln -sf libspool.so.$(SOVERSION) "$(DESTDIR)$(libdir)/libspool.so"
	@$(call fill_in,spool.pc,pkgconfig)
	@$(call fill_in,spoolConfig.cmake,cmake/spool)
	@$(call fill_in,spoolConfigVersion.cmake,cmake/spool)

uninstall:
	rm -f $(foreach file,$(notdir $(HEADERS)),"$(DESTDIR)$(includedir)/$(file)")
	rm -f $(foreach file,libspool.a libspool_jansson.a libspool.so libspool.so.$(SOVERSION) $(SHARED_FILE) \
	                     libspool_wgpu.so pkgconfig/spool.pc,"$(DESTDIR)$(libdir)/$(file)")
	rm -f "$(DESTDIR)$(libdir)/spool/libjansson.so.4" "$(DESTDIR)$(libdir)"/spool/libzip.so.?
	rm -f "$(DESTDIR)$(libdir)"/cmake/spool/spoolConfig*.cmake
	rmdir "$(DESTDIR)$(libdir)/spool" "$(DESTDIR)$(libdir)/cmake/spool" 2>/dev/null || true

# It needs no git, so a tarball can make the next one.
dist:
	tar --create --gzip --file $(BUILD)/spool-$(VERSION).tar.gz --transform 's|^|spool-$(VERSION)/|' \
	    --sort=name --owner=0 --group=0 --exclude __pycache__ --exclude '.*_cache' \
	    README.md Makefile .ci .clang-format .clang-tidy .gitignore tensor kernels autograd nn examples tests bench docs \
	    packaging python pyproject.toml

.PHONY: install uninstall dist
