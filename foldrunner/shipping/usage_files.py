from foldrunner.core.store.attempts import AttemptFolder

Journal = AttemptFolder.journal
