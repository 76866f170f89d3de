// The optimiser family's entries for Muon.
#pragma once
#include "kernels/optimizer.h"

void pack_for_muon(const spk_muon_batch *batch, double momentum_share, double norm);
void unpack_from_muon(const spk_muon_batch *batch, double scale);
