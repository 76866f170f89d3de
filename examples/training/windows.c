#include "windows.h"

windows windows_at(sp_tensor *text, sp_tensor *starts, int64_t length) {
    sp_tensor *tokens = sp_index_select(text, 0, sp_add(starts, sp_arange(0, length + 1, 1)));
    return (windows){sp_slice(tokens, 1, 0, length), sp_slice(tokens, 1, 1, SP_END)};
}
