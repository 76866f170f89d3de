#include "autograd/observer.h"

enum { MOST_OBSERVERS = 8 };

static spi_observer *observers[MOST_OBSERVERS];  // filled from the start, atomically

void spi_observe(spi_observer *observer) {
    for (int i = 0; i < MOST_OBSERVERS; i++) {
        spi_observer *held = NULL;
        __atomic_compare_exchange_n(&observers[i], &held, observer, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
        if (!held || held == observer) return;
    }
    sp_fail("the tape has too many observers");
}

void spi_notify(spi_event event) {
    for (int i = 0; i < MOST_OBSERVERS; i++) {
        spi_observer *observer = __atomic_load_n(&observers[i], __ATOMIC_RELAXED);
        if (!observer) return;
        observer(&event);
    }
}
